"""How functions are compiled: cached entry points, inlined parts, and hooks chosen by type.

Numba would optimise each function and make machine code of it, and then do so again in each of its
callers. Here only an entry point goes through LLVM, once, together with all that it calls.
"""

import copy
import functools
import gc
import logging
import pickle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding as llvm
from numba import njit
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.serialize import dumps
from numba.extending import overload
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from pdd_stream.runtime.progress import pausing_estimates


class _Library(JITCodeLibrary):
    """Numba's holder of a function's LLVM code, which here takes that code in as it is."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout


class _InnerLibrary(_Library):
    """The code of a function that only kernels call. It never becomes machine code by itself."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(copy.copy(codegen), name)
        self.codegen.set_env = lambda *_: None  # this would write to the machine code's data

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _KernelLibrary(_Library):
    """The code of an entry point, which takes in that of its callees, and of theirs."""

    def add_linking_library(self, library: Any) -> None:
        if library not in self._linking_libraries:
            super().add_linking_library(library)
            if isinstance(library, _InnerLibrary):
                for callee in library._linking_libraries:
                    self.add_linking_library(callee)

    def add_ir_module(self, module: Any) -> None:
        # The wrapper that unpacks Python's arguments is long, and runs just once for each call.
        # It also writes the fields of `structs`, and so the kernel must not be merged into it.
        for function in module.functions:
            if function.name.startswith("_ZN7cpython"):
                function.attributes.update(["optnone", "noinline"])
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = llvm.Linkage.internal
        tuning = llvm.create_pipeline_tuning_options(speed_level=3)
        tuning.loop_vectorization, tuning.slp_vectorization = True, False
        passes = llvm.create_pass_builder(self.codegen._tm, tuning)
        passes.getModulePassManager().run(self._final_module, passes)


# Numba's passes for what no kernel has: closures, `with`, array expressions and literal types.
_IDLE_PASSES = {
    "with_lifting",
    "inline_closure_likes",
    "make_function_op_code_to_jit_function",
    "inline_inlinables",
    "dead_branch_prune",
    "find_literally",
    "literal_unroll",
    "LiteralPropagation",
    "inline_overloads",
    "nopython_rewrites",
}


class _Compiler(Compiler):
    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [step for step in pipeline.passes if step[0].name() not in _IDLE_PASSES]
        return [pipeline]

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        kind = _InnerLibrary if self.state.flags.no_cpython_wrapper else _KernelLibrary
        self.state.library = kind(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


# Kernels never allocate, so they need none of Numba's reference counting.
# fastmath is spelled out because a callee otherwise inherits it from its first caller.
_OPTIONS: Any = {"_nrt": False, "fastmath": False, "error_model": "numpy"}
_OPTIONS |= {"no_cfunc_wrapper": True, "pipeline_class": _Compiler}
_INNER = _OPTIONS | {"no_cpython_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point, cached on disk wherever a cache folder can be written."""
    dispatcher = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return njit(**_INNER)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function into each of its callers."""
    return njit(forceinline=True, **_INNER)(function)


def hook(default: Callable[..., Any]) -> Any:
    """Like `functools.singledispatch` on a named tuple, but resolved while compiling.

    Passing jitted functions as arguments would do the same, but defeats Numba's disk cache.
    """
    versions: dict[type, Callable[..., Any]] = {}

    @overload(default, jit_options=_INNER | {"forceinline": True}, strict=False)
    @functools.wraps(default)
    def choose(*argument_types: Any) -> Callable[..., Any]:
        return versions.get(argument_types[0].instance_class, default)

    default.register = lambda job: functools.partial(versions.setdefault, job)  # type: ignore[attr-defined]
    return default


class _KernelCache(FunctionCache):
    """Numba's cache, made to notice a change in any kernel's source and a damaged file.

    Numba watches only the entry point's own file, so an upgrade would leave old callees running.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        own_source = Path(function.__code__.co_filename).read_bytes()
        stamp = xxh3_128_digest(_kernel_sources_digest() + own_source)
        self._cache_file = _CacheFiles(Path(self.cache_path, self._impl.filename_base), stamp)


@dataclass
class _CacheFiles:
    """A file for each signature. With no index to share, processes can compile side by side."""

    prefix: Path
    stamp: bytes

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            stored = self._path(key).read_bytes()
            checksum, code = stored[: len(self.stamp)], stored[len(self.stamp) :]
            if checksum == xxh3_128_digest(self.stamp + code):
                return pickle.loads(code)
        return None

    def save(self, key: Any, compiled: Any) -> None:
        code = dumps(compiled)
        # A file that is cut short fails its checksum, and the kernel is then compiled again.
        with suppress(OSError):
            self._path(key).write_bytes(xxh3_128_digest(self.stamp + code) + code)

    def _path(self, key: Any) -> Path:
        return Path(f"{self.prefix}.{xxh3_64_hexdigest(repr(key).encode())}.nbc")


@functools.cache
def _kernel_sources_digest() -> bytes:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return xxh3_128_digest(b"".join([numba.__version__.encode(), *sources]))


class _CompileListener(event.Listener):
    """Says once why the first run is slow, and pauses what compiling would mislead or be slowed by.

    Numba compiles on one thread at a time, and compiles a function's callees within it.
    """

    def __init__(self) -> None:
        self._has_spoken = False
        self._pauses: list[ExitStack] = []

    def on_start(self, compilation: event.Event) -> None:
        self._pauses.append(ExitStack())
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if len(self._pauses) > 1 or not module.startswith("pdd_stream."):
            return
        self._pauses[0].enter_context(pausing_estimates())
        # Numba makes millions of objects, and searching them for cycles takes a tenth of its time.
        if gc.isenabled():
            self._pauses[0].callback(gc.enable)
            gc.disable()
        if not self._has_spoken:
            self._has_spoken = True
            logging.getLogger("pdd_stream").warning(
                "pdd_stream is compiling its kernels for this machine; later runs load them."
            )

    def on_end(self, compilation: event.Event) -> None:
        if self._pauses:  # this module may have been imported while Numba was compiling
            self._pauses.pop().close()


event.register("numba:compile", _CompileListener())
