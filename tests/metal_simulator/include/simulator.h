// What compiled kernels call in runtime.cpp.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace sim {

constexpr unsigned SIMD_WIDTH = 32;

struct Position {
  unsigned group[3], in_group[3], in_grid[3], index;
};

// What each lane of a simdgroup brought to one operation.
struct Shared {
  uint32_t active;
  alignas(16) char values[SIMD_WIDTH][16];

  template <class T>
  const T& of(unsigned lane) const {
    static_assert(sizeof(T) <= sizeof values[0]);
    return *reinterpret_cast<const T*>(values[lane]);
  }
};

const Shared& share(const void* value, size_t size, int line);  // Waits for the simdgroup.
void barrier(int line, bool orders_threadgroup_memory);
uintptr_t threadgroup_memory(unsigned variable, size_t size);
unsigned lane();
[[noreturn]] void fail(const char* fault, int line = 0);

// Written for each kernel: runs one thread.
void run_thread(const Position& position, const uintptr_t* buffers);

}  // namespace sim
