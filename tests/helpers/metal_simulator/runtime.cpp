// Runs one dispatch, with a fiber for each GPU thread.
//
//   kernel BACKWARDS GROUPS GRID_X GRID_Y GRID_Z GROUP_X GROUP_Y GROUP_Z INPUT_COUNT FILE...
//
// Each file is a buffer, and those after the inputs are written back. A name ends with +N for a buffer that starts N
// bytes past a multiple of 16, as a view may. A simdgroup runs as far ahead of the others as
// barriers let it. Going forwards, every buffer ends at a guard page; going backwards, it starts at one. At most GROUPS
// threadgroups run. For each buffer it prints the bytes loaded and the bytes stored, which are zero unless the kernel
// was compiled to report them. Last it prints the bytes of threadgroup memory.
#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "simulator.h"

namespace sim {
namespace {

constexpr unsigned MAX_THREADS = 256;  // The most that every Apple GPU allows whatever the kernel's register use.
constexpr unsigned MAX_BUFFERS = 31;
constexpr unsigned MAX_VARIABLES = 16;
constexpr size_t MAX_THREADGROUP_BYTES = 32 << 10;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t GUARD_BYTES = size_t(1) << 32;

enum class State { running, at_simd_operation, at_barrier, finished };

struct Fiber {
  jmp_buf context;  // swapcontext would make a system call at each switch.
  State state;
  int line;
  Position position;
};

struct Region {
  char* start;
  size_t size;
};

bool backwards;
Fiber fibers[MAX_THREADS];
Fiber* current;
jmp_buf scheduler;
Region regions[MAX_BUFFERS];
unsigned buffer_count;
size_t traffic[MAX_BUFFERS][2];
uintptr_t buffers[MAX_BUFFERS];
Region variables[MAX_VARIABLES];
size_t threadgroup_bytes;
// Lanes that have moved on fill one of these while the others still read the other.
Shared shared[2];
unsigned filling;

unsigned in_order(unsigned index, unsigned count) {
  return backwards ? count - 1 - index : index;
}

Region guarded(size_t size) {
  const size_t page = getpagesize(), pages = (size + page - 1) / page * page;
  void* reserved = mmap(nullptr, pages + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) fail("the simulator is out of address space");
  char* usable = static_cast<char*>(reserved) + GUARD_BYTES;
  mprotect(usable, pages, PROT_READ | PROT_WRITE);
  return {backwards ? usable : usable + pages - size, size};
}

Region load(const char* path) {
  FILE* file = fopen(path, "rb");
  fseek(file, 0, SEEK_END);
  const size_t skew = atoi(strrchr(path, '+') + 1);
  Region region = guarded(ftell(file) + (skew ? 16 : 0));
  region = {region.start + skew, size_t(ftell(file))};
  rewind(file);
  if (fread(region.start, 1, region.size, file) != region.size) fail("a buffer can't be read");
  fclose(file);
  return region;
}

void save(const char* path, Region region) {
  FILE* file = fopen(path, "wb");
  fwrite(region.start, 1, region.size, file);
  fclose(file);
}

void suspend(State state, int line) {
  current->state = state;
  current->line = line;
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] void resume() {
  if (!_setjmp(scheduler)) _longjmp(current->context, 1);
}

void fiber_main() {
  for (;;) {
    suspend(State::finished, 0);
    run_thread(current->position, buffers);
  }
}

[[gnu::noinline]] void start_fiber(unsigned index) {
  static char stacks[MAX_THREADS][STACK_BYTES];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index];
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  current = fibers + index;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void count(const void* address, size_t size, bool is_store) {
  for (unsigned i = 0; i < buffer_count; i++) {
    if (size_t(static_cast<const char*>(address) - regions[i].start) < regions[i].size) {
      traffic[i][is_store] += size;
    }
  }
}

// Runs until each lane has finished or is at a barrier.
void run_simdgroup(Fiber* lanes, unsigned count) {
  for (;;) {
    uint32_t active = 0;
    int line = 0;
    bool diverged = false, any_at_barrier = false;
    for (unsigned i = 0; i < count; i++) {
      current = lanes + in_order(i, count);
      if (current->state <= State::at_simd_operation) resume();
      any_at_barrier |= current->state == State::at_barrier;
      if (current->state != State::at_simd_operation) continue;
      diverged |= active && current->line != line;
      line = current->line;
      active |= 1u << lane();
    }
    if (!active) return;
    if (diverged || any_at_barrier) fail("lanes diverge at a simdgroup operation", line);
    shared[filling].active = active;
    filling ^= 1;
  }
}

void run_threadgroup(unsigned threads) {
  for (Region variable : variables) {
    if (variable.start) memset(variable.start, 0xFF, variable.size);
  }
  const unsigned simdgroups = (threads + SIMD_WIDTH - 1) / SIMD_WIDTH;
  for (;;) {
    for (unsigned i = 0; i < simdgroups; i++) {
      const unsigned first = in_order(i, simdgroups) * SIMD_WIDTH;
      run_simdgroup(fibers + first, threads - first < SIMD_WIDTH ? threads - first : SIMD_WIDTH);
    }
    for (unsigned i = 1; i < threads; i++) {
      if (fibers[i].state != fibers[0].state || fibers[i].line != fibers[0].line) {
        fail("a barrier is not reached by every thread", fibers[i].line ?: fibers[0].line);
      }
    }
    if (fibers[0].state == State::finished) return;
    for (unsigned i = 0; i < threads; i++) fibers[i].state = State::running;
  }
}

// As Metal's dispatchThreads does, the grid counts threads and the last threadgroup on an axis may be smaller.
void dispatch(const unsigned grid[3], const unsigned group[3], unsigned most_groups) {
  if (group[0] * group[1] * group[2] > MAX_THREADS) fail("more than 256 threads in a threadgroup");
  for (unsigned i = 0; i < group[0] * group[1] * group[2]; i++) start_fiber(i);
  unsigned counts[3], total = 1;
  for (int axis = 0; axis < 3; axis++) total *= counts[axis] = (grid[axis] + group[axis] - 1) / group[axis];
  for (unsigned number = 0; number < total && number < most_groups; number++) {
    Position position;
    unsigned size[3], threads = 1;
    for (unsigned axis = 0, rest = in_order(number, total); axis < 3; rest /= counts[axis++]) {
      position.group[axis] = rest % counts[axis];
      const unsigned left = grid[axis] - position.group[axis] * group[axis];
      threads *= size[axis] = left < group[axis] ? left : group[axis];
    }
    for (position.index = 0; position.index < threads; position.index++) {
      for (unsigned axis = 0, rest = position.index; axis < 3; rest /= size[axis++]) {
        position.in_group[axis] = rest % size[axis];
        position.in_grid[axis] = position.group[axis] * group[axis] + position.in_group[axis];
      }
      Fiber& fiber = fibers[position.index];
      fiber.state = State::running;
      fiber.position = position;
    }
    run_threadgroup(threads);
  }
}

}  // namespace

void fail(const char* fault, int line) {
  fprintf(stderr, line ? "%s (line %d)\n" : "%s\n", fault, line);
  _exit(1);
}

unsigned lane() {
  return current->position.index % SIMD_WIDTH;
}

const Shared& share(const void* value, size_t size, int line) {
  Shared& round = shared[filling];
  memcpy(round.values[lane()], value, size);
  suspend(State::at_simd_operation, line);
  return round;
}

void multiply_accumulate(const float operands[4], float sums[2], int line) {
  const Shared& lanes = share(operands, 4 * sizeof(float), line);
  if (~lanes.active) fail("a matrix product with inactive lanes", line);
  const unsigned row = row_of(lane()), column = column_of(lane());
  for (unsigned k = 0; k < 8; k++) {
    const float left = lanes.of<float[4]>(lane_of(row, k))[k % 2];
    for (unsigned i = 0; i < 2; i++) sums[i] += left * lanes.of<float[4]>(lane_of(k, column))[2 + i];
  }
}

void barrier(int line, bool orders_threadgroup_memory) {
  if (threadgroup_bytes && !orders_threadgroup_memory) fail("a barrier doesn't order threadgroup memory", line);
  suspend(State::at_barrier, line);
}

uintptr_t threadgroup_memory(unsigned variable, size_t size) {
  if (variable >= MAX_VARIABLES) fail("too many threadgroup variables for the simulator");
  if (!variables[variable].start) {
    threadgroup_bytes += (size + 15) / 16 * 16;
    if (threadgroup_bytes > MAX_THREADGROUP_BYTES) fail("more than 32 KiB of threadgroup memory");
    variables[variable] = guarded(size);
    memset(variables[variable].start, 0xFF, size);
  }
  return reinterpret_cast<uintptr_t>(variables[variable].start);
}

}  // namespace sim

// Zig's runtime library lacks this one. It rounds to the nearest, with ties to even. The bits travel as
// _Float16, which uses the same register, because returning a __bf16 would make clang call this again.
extern "C" _Float16 __truncsfbf2(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return __builtin_bit_cast(_Float16, uint16_t(value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
}

// What clang's sanitizer calls.
#define ON_UNDEFINED(check, fault) \
  extern "C" void __ubsan_handle_##check##_minimal_abort() { sim::fail(fault); }
ON_UNDEFINED(type_mismatch, "a misaligned access")
ON_UNDEFINED(out_of_bounds, "an array index is out of bounds")
ON_UNDEFINED(shift_out_of_bounds, "a shift by the whole width or more")
ON_UNDEFINED(divrem_overflow, "a division by zero")

// What clang's coverage instrumentation calls.
#define ON_ACCESS(size) \
  extern "C" void __sanitizer_cov_load##size(void* address) { sim::count(address, size, false); } \
  extern "C" void __sanitizer_cov_store##size(void* address) { sim::count(address, size, true); }
ON_ACCESS(1) ON_ACCESS(2) ON_ACCESS(4) ON_ACCESS(8) ON_ACCESS(16)
extern "C" void __sanitizer_cov_trace_pc() {}

int main(int argc, char** argv) {
  using namespace sim;
  signal(SIGSEGV, [](int) { fail("an access is out of bounds"); });
  backwards = atoi(argv[1]);
  unsigned sizes[6];
  for (int i = 0; i < 6; i++) sizes[i] = atoi(argv[3 + i]);
  char** files = argv + 10;
  const unsigned inputs = atoi(argv[9]);
  buffer_count = argc - 10;
  if (buffer_count > MAX_BUFFERS) fail("more than 31 buffers");
  for (unsigned i = 0; i < buffer_count; i++) {
    regions[i] = load(files[i]);
    buffers[i] = reinterpret_cast<uintptr_t>(regions[i].start);
  }
  dispatch(sizes, sizes + 3, atoi(argv[2]));
  for (unsigned i = 0; i < buffer_count; i++) {
    if (i >= inputs) save(files[i], regions[i]);
    printf("%zu %zu\n", traffic[i][0], traffic[i][1]);
  }
  printf("%zu\n", threadgroup_bytes);
}
