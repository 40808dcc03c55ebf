"""Compiling the kernels for another CPU, and running Arm programs under qemu-user."""

import ctypes
import functools
import tempfile
from pathlib import Path

import numpy as np
from llvmlite import binding

from kopitiam_mlx.backends.cpu.instruction_sets import INSTRUCTION_SETS
from kopitiam_mlx.backends.cpu.runtime import scheduler
from kopitiam_mlx.backends.cpu.runtime.programs import Count, argument_words
from kopitiam_mlx.jit.compiler import emit
from kopitiam_mlx.jit.machine import optimised as optimised_for
from kopitiam_mlx.support.arithmetic import round_up

from .metal_simulator.compiler import run, zig

TARGETS = {
    "avx512-vnni": ("x86_64-linux-gnu", "cascadelake"),
    "avx2": ("x86_64-linux-gnu", "haswell"),
    "arm-dot": ("aarch64-linux-gnu", "apple-m1"),
    "portable": ("x86_64-linux-gnu", "x86-64"),
}
IMAGE_ADDRESS = 1 << 36
ALIGNMENT = 64
FIRST_ROW = scheduler.MAILBOX_WORDS + 8  # in words
# The image starts with the mailbox, the scheduler's arguments and the rows. A row names its kernel by number.
MAIN = """
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
typedef void kernel(long, long, long);
kernel KERNELS;
static kernel* const kernels[] = {KERNELS};
static void* work(void* arguments) { for (;;) kernels[1]((long)arguments, 0, 1); }
int main(int count, char** words) {
  int image = open(words[1], O_RDWR);
  long* memory = mmap((void*)IMAGE_ADDRESS, lseek(image, 0, SEEK_END), 3, MAP_SHARED | MAP_FIXED, image, 0);
  long* arguments = memory + MAILBOX_WORDS;
  for (long* row = (long*)arguments[1]; row < (long*)arguments[2]; row += ROW_WORDS) *row = (long)kernels[*row];
  pthread_t worker;
  pthread_create(&worker, 0, work, arguments);
  kernels[0]((long)arguments, 0, 0);
  _exit(0);
}
"""


def optimised(kernel, spec, target, name="kernel"):
    """LLVM's target machine, and the kernel's optimised module for it."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple, cpu = TARGETS[target]
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3, reloc="pic", codemodel="small")
    return machine, optimised_for(emit(kernel, spec, name), machine)


def assembly(kernel, spec, target):
    """The kernel's assembly for one of the `TARGETS`."""
    machine, module = optimised(kernel, spec, target)
    return machine.emit_assembly(module)


@functools.cache
def _arm_object(kernel, spec, name):
    machine, module = optimised(kernel, spec, "arm-dot", name)
    return machine.emit_object(module)


def _arrays_of(calls):
    for call in calls:
        for argument in call.arguments.values():
            values = argument if isinstance(argument, list) else [argument]
            yield from (value for value in values if isinstance(value, np.ndarray))


def _merged_bounds(arrays):
    """The ranges of this process's addresses that the arrays cover, each starting at an aligned address."""
    merged = []
    for low, high in sorted(map(np.lib.array_utils.byte_bounds, arrays)):
        low -= low % ALIGNMENT
        if merged and low <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return merged


class _ImageLayout:
    """Where the arguments' memory lies in the file that the emulated program maps, after its header."""

    def __init__(self, arrays, header_bytes):
        self.memories = {}  # by their offset in the image
        self.size = header_bytes
        for low, high in _merged_bounds(arrays):
            self.memories[self.size] = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low))
            self.size += round_up(high - low, ALIGNMENT)

    def address_of(self, array):
        """The address at which the emulated program sees this array."""
        address = array.ctypes.data
        offset = max(offset for offset, memory in self.memories.items() if memory.ctypes.data <= address)
        return IMAGE_ADDRESS + offset + address - self.memories[offset].ctypes.data


class EmulatedProgram:
    """Stands in for `Program`: copies the arguments' memory to a file, and runs two Arm threads on that."""

    def __init__(self, waves):
        self.rows = [(wave, call) for wave in waves for call in wave.calls]
        isa = INSTRUCTION_SETS["arm-dot"]
        used = [(call.kernel, call.spec) for _, call in self.rows]
        self.variants = list(dict.fromkeys([(scheduler.lead, isa), (scheduler.follow, isa), *used]))

    def run(self, counts=None):
        header = np.zeros(FIRST_ROW + len(self.rows) * scheduler.ROW_WORDS, np.int64)
        layout = _ImageLayout(_arrays_of(call for _, call in self.rows), header.nbytes)
        self._fill_header(header, layout, counts)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            image = np.memmap(folder / "image", np.uint8, "w+", shape=(layout.size,))
            image[: header.nbytes] = header.view(np.uint8)
            for offset, memory in layout.memories.items():
                image[offset : offset + len(memory)] = memory
            before = image.copy()
            run("qemu-aarch64", _linked(folder, self.variants), folder / "image")
            # Alignment brings in bytes that belong to other objects, so only what the program changed is copied back.
            changed = image != before
            for offset, memory in layout.memories.items():
                span = slice(offset, offset + len(memory))
                np.copyto(memory, image[span], where=changed[span])

    def _fill_header(self, header, layout, counts):
        def resolved(value):
            if isinstance(value, Count):
                return counts[value.name] * value.factor
            if isinstance(value, list):
                return list(map(resolved, value))
            if isinstance(value, np.ndarray):
                return layout.address_of(value)
            return value

        header[scheduler.THREADS] = 2
        lead_arguments = IMAGE_ADDRESS + np.array([0, 8 * FIRST_ROW, header.nbytes])
        header[scheduler.MAILBOX_WORDS :][:3] = lead_arguments
        for row, (wave, call) in zip(header[FIRST_ROW:].reshape(len(self.rows), -1), self.rows, strict=True):
            arguments = {name: resolved(value) for name, value in call.arguments.items()}
            words = argument_words(call._replace(arguments=arguments))
            row[scheduler.ENTRY] = self.variants.index((call.kernel, call.spec))
            row[scheduler.CALLS] = len(wave.calls)
            row[scheduler.TASKS] = resolved(wave.tasks)
            row[scheduler.ARGUMENTS :][: len(words)] = words


def _linked(folder, variants):
    """Build the Arm executable that has these kernels."""
    names = [f"kernel{index}" for index in range(len(variants))]
    for name, variant in zip(names, variants, strict=True):
        (folder / f"{name}.o").write_bytes(_arm_object(*variant, name))
    (folder / "main.c").write_text(MAIN)
    constants = {
        "KERNELS": ",".join(names),
        "IMAGE_ADDRESS": f"{IMAGE_ADDRESS}L",
        "MAILBOX_WORDS": scheduler.MAILBOX_WORDS,
        "ROW_WORDS": scheduler.ROW_WORDS,
    }
    defines = [f"-D{name}={value}" for name, value in constants.items()]
    sources = [folder / "main.c", *folder.glob("*.o")]
    run(zig(), "cc", "-target", "aarch64-linux-musl", "-O1", *defines, *sources, "-o", folder / "program")
    return folder / "program"
