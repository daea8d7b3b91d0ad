"""What numba lacks for writing kernels: raw pointers, stack buffers and atomics.

A function marked `instruction` runs at compile time. It is given an LLVM builder and its arguments
as LLVM values, and what it emits takes the place of the call. Other such code may call it directly.
"""

import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.types.containers import BaseTuple
from numba.core.types.misc import unliteral
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

# Names for the annotations of compiled code. Numba infers the real types.
Pointer = Any
Record = Any
Element = Any  # A scalar whose type, not its value, says what a pointer points at.

# Numba has no floats of 16 or 8 bits, so integer types stand for them.
BFLOAT16, FLOAT16, E4M3 = np.uint16(0), np.int16(0), np.uint8(0)
FLOAT32, INT32, INT64 = np.float32(0), np.int32(0), np.int64(0)

_chosen = numba.config.CPU_FEATURES
FEATURES = frozenset((get_host_cpu_features() if _chosen is None else _chosen).split(","))
HAS_AVX512 = "+avx512f" in FEATURES
HAS_BFLOAT16_DOT = "+avx512bf16" in FEATURES

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

compiled = numba.njit(no_cpython_wrapper=True, **_OPTIONS)  # Callable from compiled code only.


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile for Python to call, without the GIL, and keep the machine code on disk."""
    # Numba's cache watches only the function's own file, so its name must cover the others.
    sources = b"".join(
        path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))
    )
    function.__qualname__ += "_" + hashlib.sha256(sources).hexdigest()[:12]
    return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)


_libraries: list[Any] = []  # They own the routines' machine code.


@global_compiler_lock
def routine(emit: Callable[..., None], num_arguments: int) -> int:
    """Compile a function of int64 that `emit` writes, and return its address, for `invoke`."""
    name = f"warmfleet_routine_{len(_libraries)}"
    library = cpu_target.target_context.codegen().create_library(name)
    module = library.create_ir_module(name)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * num_arguments), name)
    code = ir.IRBuilder(function.append_basic_block())
    emit(code, *function.args)
    code.ret_void()
    library.add_ir_module(module)
    _libraries.append(library)
    return int(library.get_pointer_to_function(name))


class PointerType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"pointer_to_{element}")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, I64)


class PointerValue(NamedTuple):
    """A pointer, as an instruction sees it."""

    value: Any
    element: Any

    @property
    def itemsize(self) -> int:
        return int(self.element.bitwidth) // 8

    @property
    def scalar(self) -> Any:
        return F32 if self.element == types.float32 else ir.IntType(self.element.bitwidth)

    def plus(self, code: Any, count: Any) -> "PointerValue":
        return self.plus_bytes(code, code.mul(count, I64(self.itemsize)))

    def plus_bytes(self, code: Any, count: Any) -> "PointerValue":
        return PointerValue(code.add(self.value, count), self.element)

    def to(self, code: Any, kind: Any) -> Any:
        return code.inttoptr(self.value, kind.as_pointer())


def instruction(result: Any, spelled: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Define an instruction, or with `spelled` the meaning of an operator.

    `result` is a numba type, or a function from the arguments' types to one (None declines them).
    """

    def define(emit: Callable[..., Any]) -> Any:
        name = spelled or emit

        class Typing(AbstractTemplate):
            key = name

            def generic(self, kinds: tuple[Any, ...], _: object) -> Any:
                kinds = tuple(unliteral(kind) for kind in kinds)
                kind = result if isinstance(result, types.Type) else result(*kinds)
                if kind is None:
                    return None
                if kinds not in lowered:
                    lowered.add(kinds)
                    lower_builtin(name, *kinds)(lower)
                return kind(*kinds)

        def lower(context: Any, code: Any, signature: Any, values: list[Any]) -> Any:
            pairs = zip(values, signature.args, strict=True)
            value = emit(code, *(_unwrap(context, code, *pair) for pair in pairs))
            return context.get_dummy_value() if value is None else value

        lowered: set[tuple[Any, ...]] = set()
        infer_global(name, types.Function(Typing))
        return emit

    return define


def _unwrap(context: Any, code: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, PointerType):
        return PointerValue(value, kind.element)
    if isinstance(kind, BaseTuple):
        pairs = zip(cgutils.unpack_tuple(code, value), kind, strict=True)
        return tuple(_unwrap(context, code, *pair) for pair in pairs)
    if isinstance(kind, types.Float):
        return context.cast(code, value, kind, types.float32)
    return value


def call(code: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of an LLVM intrinsic or of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return code.call(cgutils.get_or_insert_function(code.module, kind, name), arguments)


@instruction(types.none)
def invoke(code: Any, address: Any, arguments: tuple[Any, ...]) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    code.call(code.inttoptr(address, kind.as_pointer()), arguments)


def _on_pointers(result: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda first, *_: result(first) if isinstance(first, PointerType) else None


@instruction(lambda address, element: PointerType(element))
def at(code: Any, address: Any, element: Any) -> Any:
    return address


@instruction(types.int64)
def address_of(code: Any, pointer: PointerValue) -> Any:
    return pointer.value


@instruction(types.int64)
def itemsize(code: Any, element: Any) -> Any:
    return I64(4 if element.type == F32 else element.type.width // 8)


@instruction(lambda count, element: PointerType(element))
def local(code: Any, count: Any, element: Any) -> Any:
    """Reserve uninitialised stack until the function returns. Never call it in a loop."""
    buffer = code.alloca(element.type, count)
    buffer.align = 64
    return code.ptrtoint(buffer, I64)


@instruction(_on_pointers(lambda pointer: pointer), operator.add)
def _advance(code: Any, pointer: PointerValue, count: Any) -> Any:
    return pointer.plus(code, count).value


@instruction(_on_pointers(lambda pointer: pointer.element), operator.getitem)
def _get(code: Any, pointer: PointerValue, index: Any) -> Any:
    return code.load(pointer.plus(code, index).to(code, pointer.scalar))


@instruction(_on_pointers(lambda pointer: types.none), operator.setitem)
def _set(code: Any, pointer: PointerValue, index: Any, value: Any) -> None:
    code.store(value, pointer.plus(code, index).to(code, pointer.scalar))


@instruction(types.none)
def copy(code: Any, target: PointerValue, source: PointerValue, count: Any) -> None:
    cgutils.raw_memcpy(code, target.to(code, I8), source.to(code, I8), count, source.itemsize)


@instruction(types.none)
def clear(code: Any, target: PointerValue, count: Any) -> None:
    cgutils.memset(code, target.to(code, I8), code.mul(count, I64(target.itemsize)), 0)


@instruction(types.none)
def prefetch(code: Any, address: PointerValue) -> None:
    for_reading, second_level, data = I32(0), I32(2), I32(1)
    target = address.to(code, I8)
    call(code, "llvm.prefetch.p0", ir.VoidType(), target, for_reading, second_level, data)


@instruction(types.int64)
def fetch_add(code: Any, counter: PointerValue, amount: Any) -> Any:
    return code.atomic_rmw("add", counter.to(code, I64), amount, "acq_rel")


@instruction(types.int64)
def observe(code: Any, counter: PointerValue) -> Any:
    """Read a counter, and see all that was written before it was raised."""
    return code.load_atomic(counter.to(code, I64), "acquire", 8)


@instruction(types.none)
def yield_core(code: Any) -> None:
    call(code, "sched_yield", I32)


@instruction(types.none)
def sleep_us(code: Any, duration: Any) -> None:
    call(code, "usleep", I32, code.trunc(duration, I32))


@instruction(types.int64)
def clock_ns(code: Any, clock: Any) -> Any:
    """Read one of the clocks of `clock_gettime`."""
    fields = cgutils.alloca_once(code, I64, 2)
    call(code, "clock_gettime", I32, code.trunc(clock, I32), fields)
    seconds, nanoseconds = code.load(fields), code.load(code.gep(fields, [I64(1)]))
    return code.add(code.mul(seconds, I64(10**9)), nanoseconds)


@instruction(types.int64)
def ceil_div(code: Any, number: Any, divisor: Any) -> Any:
    return code.udiv(code.add(number, code.sub(divisor, I64(1))), divisor)
