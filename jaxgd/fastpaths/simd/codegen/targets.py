"""The instruction sets, and LLVM's work for them. llvmlite is imported when it is first needed."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgd.fastpaths.simd.codegen.code import Code, Variable


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    triple: str
    cpu: str
    features: str


TARGETS = {
    "avx512": Target(64, 32, "x86_64-unknown-linux-gnu", "x86-64-v4", ""),
    "avx2": Target(32, 16, "x86_64-unknown-linux-gnu", "x86-64-v3", ""),
    "neon": Target(16, 32, "aarch64-unknown-linux-gnu", "generic", "+neon"),
}


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def on_this_machine(name: str | None = None) -> Target | None:
    """By default the widest. One that is named is split into the instructions that there are."""
    if os.name != "posix":  # elsewhere LLVM may not find the C library
        return None
    llvm = _llvm()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith(("aarch64", "arm64")):
        own = "neon"
    elif triple.startswith("x86_64") and features.get("avx2") and features.get("fma"):
        own = "avx512" if features.get("avx512dq") else "avx2"
    else:
        return None
    enabled = features.flatten() + ",-avx512f" * (name == "avx2" and own == "avx512")
    return TARGETS[name or own]._replace(
        triple=triple, cpu=llvm.get_host_cpu_name(), features=enabled
    )


@contextlib.contextmanager
def flushing_subnormals(code: Code, target: Target) -> Iterator[None]:
    if target.triple.startswith("x86_64"):
        status = Variable(code.constant(0, np.dtype(np.int32)))
        code.call("llvm.x86.sse.stmxcsr", None, f"ptr {status.pointer}")
        before, flags = status.get(), 0x8040

        def put(value: Any) -> None:
            status.set(value)
            code.call("llvm.x86.sse.ldmxcsr", None, f"ptr {status.pointer}")
    else:
        before, flags = code.call("llvm.aarch64.get.fpcr", code.constant(0)), 1 << 24

        def put(value: Any) -> None:
            code.call("llvm.aarch64.set.fpcr", None, value)

    put(before | flags)
    yield
    put(before)


def _prepared(text: str, target: Target, cleanup: contextlib.ExitStack) -> tuple[Any, Any]:
    llvm = _llvm()
    architecture = llvm.Target.from_triple(target.triple)
    machine = architecture.create_target_machine(target.cpu, target.features, opt=2, jit=True)
    # In LLVM's global context, every module's constants would be kept for ever.
    context = cleanup.enter_context(llvm.create_context())
    module = cleanup.enter_context(llvm.parse_assembly(text, context=context))
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module, machine


def assembly(text: str, target: Target) -> str:
    with contextlib.ExitStack() as cleanup:
        module, machine = _prepared(text, target, cleanup)
        return machine.emit_assembly(module)


def loaded(text: str, target: Target, pointers: int) -> Any:
    """The function `run`, which releases the GIL. Its code is freed with it."""
    with contextlib.ExitStack() as cleanup:
        engine = cleanup.enter_context(
            _llvm().create_mcjit_compiler(*_prepared(text, target, cleanup))
        )
        engine.finalize_object()
        kind = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers)
        function = kind(engine.get_function_address("run"))
        # The garbage collector could free the context before the engine that is in it.
        weakref.finalize(function, cleanup.pop_all().close).atexit = False
    return function
