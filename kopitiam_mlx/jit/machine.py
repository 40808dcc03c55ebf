"""From LLVM IR to machine code, and from machine code to an address in this process."""

import functools
import threading
from typing import NamedTuple

import llvmlite
from llvmlite import binding, ir

_OPTIMISATION_LEVEL = 3
_lock = threading.Lock()  # llvmlite locks each call, but loading takes several.


class Processor(NamedTuple):
    """A CPU, in LLVM's words."""

    triple: str
    name: str
    features: str  # such as "+avx2,-avx512f"


@functools.cache
def host_processor() -> Processor:
    """The CPU that this process runs on."""
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't list them on every system. The CPU's name then implies them.
        features = ""
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def compiler_version() -> str:
    """The version of llvmlite, which brings its own LLVM."""
    return llvmlite.__version__


def optimised(module: ir.Module, machine: binding.TargetMachine) -> binding.ModuleRef:
    """The module, checked and optimised for a target machine."""
    parsed = binding.parse_assembly(str(module))
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(_OPTIMISATION_LEVEL)
    tuning.slp_vectorization = False  # Kernels are vectorised by hand.
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def object_code(module: ir.Module) -> bytes:
    """Compile a module to an object file for this CPU."""
    machine = _host_machine()
    return machine.emit_object(optimised(module, machine))


def load(code: bytes, function: str) -> int:
    """Link an object file into this process for good, and return the address of one of its functions."""
    with _lock:
        linker = _linker()
        linker.add_object_file(binding.ObjectFileRef.from_data(code))
        linker.finalize_object()
        return linker.get_function_address(function)


def _host_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()  # `Code.pinned` emits inline assembly.
    processor = host_processor()
    # These are Numba's settings, so they are the ones that llvmlite's linker is tested with on each system.
    relocation = "static" if processor.triple.startswith("x86") else "default"
    return binding.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.features, _OPTIMISATION_LEVEL, relocation, codemodel="jitdefault", jit=True
    )


@functools.cache
def _linker() -> binding.ExecutionEngine:
    empty = binding.parse_assembly("")
    empty.triple = host_processor().triple
    return binding.create_mcjit_compiler(empty, _host_machine())
