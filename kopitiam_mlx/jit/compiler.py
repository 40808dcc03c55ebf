"""Compiling kernels with LLVM, or loading them from the cache on disk.

A kernel is `def kernel(code, spec, task, thread, *, name: Address | Value | Float, ...)`. `spec` is fixed at compile
time. The keyword arguments arrive at run time, as a table of 64-bit words.
"""

import ctypes
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from llvmlite import ir

from . import machine, object_cache, sources
from .vectors import F32, I32, I64, VOID, Address, Code, Value

Kernel = Callable[..., None]
KernelEntry = Callable[[int, int, int], None]  # It takes the address of the arguments, the task and the thread.
Float = Annotated[Value, "float32"]
Rest = Annotated[Address, "rest"]  # The last argument may be a list of words, which the kernel sees as a table.
_NativeEntry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # A call releases the GIL.


class CompiledKernel(NamedTuple):
    """A kernel's machine code."""

    address: int  # for calls from other compiled code
    ctypes: KernelEntry  # for calls from Python


def float_word(number: float) -> int:
    """The word that passes a number to a `Float` argument."""
    return int(np.float32(number).view(np.uint32))


@functools.cache
def parameters(kernel: Kernel) -> dict[str, object]:
    """The names of a kernel's run-time arguments, in order, each with its annotation."""
    listed = inspect.signature(kernel).parameters.values()
    return {entry.name: entry.annotation for entry in listed if entry.kind is entry.KEYWORD_ONLY}


def emit(kernel: Kernel, spec: Hashable, name: str) -> ir.Module:
    """A module with the kernel as `void name(int64 arguments, int64 task, int64 thread)`."""
    function = ir.Function(ir.Module(), ir.FunctionType(VOID, [I64] * 3), name)
    function.attributes.add("nounwind")
    code = Code(ir.IRBuilder(function.append_basic_block()))
    table, task, thread = (Value(code, word) for word in function.args)
    kernel(code, spec, task, thread, **_arguments_in(table, kernel))
    code.builder.ret_void()
    return function.module


def _arguments_in(table: Value, kernel: Kernel) -> dict[str, Value | Address]:
    """Emit the code that reads a kernel's run-time arguments from the table at this address."""
    code = table.code
    arguments: dict[str, Value | Address] = {}
    for index, (name, kind) in enumerate(parameters(kernel).items()):
        word = code.address(table).word(index)
        if kind is Address:
            arguments[name] = code.address(word)
        elif kind is Float:
            arguments[name] = word.to(I32).view(F32)
        elif kind is Rest:
            arguments[name] = code.address(table + 8 * index)
        else:
            arguments[name] = word
    return arguments


def call(entry: Value, kernel: Kernel, task: Value, thread: Value, **arguments: Value | Address) -> None:
    """From one kernel, call a compiled variant of another, whose address is `entry`."""
    table = entry.code.stack(8 * len(arguments))
    for index, name in enumerate(parameters(kernel)):
        value = arguments[name]
        word = value.as_word() if isinstance(value, Address) else value
        table.set_word(index, word.view(I32).to(I64) if word.element == F32 else word)
    entry.code.call_kernel(entry, table.as_word(), task, thread)


@functools.cache
def compiled(kernel: Kernel, spec: Hashable) -> CompiledKernel:
    """Compile a kernel for one spec, or load it from the cache on disk."""
    name = _variant_name(kernel, spec)
    code = object_cache.read(name)
    if code is None:
        _announce_compiling()
        code = machine.object_code(emit(kernel, spec, name))
        object_cache.write(name, code)
    address = machine.load(code, name)
    return CompiledKernel(address, _NativeEntry(address))


def _variant_name(kernel: Kernel, spec: Hashable) -> str:
    """A name that changes with all that the machine code depends on: the source, the spec, the compiler and the CPU.

    So processes that share a cache only ever write the same code to a file.
    """
    identity = repr((sources.file_digest(Path(kernel.__code__.co_filename)), spec, cpu_identity()))
    return f"{kernel.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"


@functools.cache
def cpu_identity() -> str:
    """The CPU's model and features, and the versions of the kernels and their compiler."""
    return repr((sources.shared_digest(), machine.compiler_version(), machine.host_processor()))


@functools.cache
def cpu_features() -> frozenset[str]:
    """The features that kernels are compiled for."""
    processor = machine.host_processor()
    features = {feature[1:] for feature in processor.features.split(",") if feature.startswith("+")}
    if processor.name.startswith("apple-"):
        features |= {"neon", "dotprod"}  # Every Apple silicon chip has these, and LLVM may list none there.
    return frozenset(features)


@functools.cache
def _announce_compiling() -> None:
    print("kopitiam-mlx: compiling kernels; later runs will reuse them", file=sys.stderr)
