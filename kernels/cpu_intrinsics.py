"""What numba lacks: raw addresses, a vector of one cache line, non-temporal stores and prefetch.

All of it is target-neutral LLVM IR except the fence. LLVM splits a line into AVX2 or NEON registers where there is
no AVX-512. Loads are volatile, so the compiler may neither repeat one nor answer it from an earlier store.
"""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from kvferry.kernels.formula import GOLDEN, MIX_FIRST, MIX_SECOND

LINE_BYTES = 64
LINE_WORDS = 8

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_LINE = ir.VectorType(_I64, LINE_WORDS)
_BYTE_POINTER = ir.IntType(8).as_pointer()


_Function = TypeVar("_Function", bound=Callable[..., Any])


def inline(function: _Function) -> _Function:
    """Compile a helper into its callers, where constant arguments fold away. It cannot allocate or raise."""
    options = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, njit(forceinline=True, **options)(function))


class _LineType(types.Type):  # type: ignore[misc]
    """Eight 64-bit words in registers."""


class _LineModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LINE)


register_model(_LineType)(_LineModel)
_line, _word, _address = _LineType("kvferry.line"), types.uint64, types.int64


def _emits(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)` into a function of up to three arguments that jitted code can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == types.void else result

        typers = (
            lambda _: (signature, lower),
            lambda _, a: (signature, lower),
            lambda _, a, b: (signature, lower),
            lambda _, a, b, c: (signature, lower),
        )
        return intrinsic(typers[len(signature.args)])

    return define


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    def descr(self, buffer: list[str]) -> None:
        super().descr(buffer)
        buffer[-1] = buffer[-1].replace("load", "load volatile", 1)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    load = builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)
    load.__class__ = _VolatileLoad  # llvmlite's builder has no option for it
    return load


def _store(builder: Any, address: Any, value: Any, align: int = 1) -> Any:
    return builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=align)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _scalar_access(bits: int) -> tuple[Any, Any]:
    """A load that zero-extends to a word, and a store of a word's low bits. Neither needs alignment."""
    kind = ir.IntType(bits)
    load = _emits(_word(_address))(lambda builder, address: builder.zext(_load(builder, address, kind), _I64))
    store = _emits(types.void(_address, _word))(
        lambda builder, address, word: _store(builder, address, builder.trunc(word, kind))
    )
    return load, store


load8, store8 = _scalar_access(8)
load16, store16 = _scalar_access(16)
load32, store32 = _scalar_access(32)
load64, store64 = _scalar_access(64)


@_emits(_line(_address))
def load_line(builder: Any, address: Any) -> Any:
    return _load(builder, address, _LINE)


@_emits(types.void(_address, _line))
def store_line(builder: Any, address: Any, line: Any) -> None:
    _store(builder, address, line)


@_emits(types.void(_address, _line))
def stream_line(builder: Any, address: Any, line: Any) -> None:
    """Store past the cache, without first reading the line. Needs an aligned address, and `fence` afterwards."""
    store = _store(builder, address, line, align=LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@_emits(types.void())
def fence(builder: Any) -> None:
    """Make streamed lines visible to other cores."""
    if platform.machine() == "x86_64":
        _call(builder, "llvm.x86.sse.sfence", ir.VoidType())  # LLVM's own fence does not promise to cover them
    else:
        builder.fence("seq_cst")


@_emits(types.void(_address))
def prefetch(builder: Any, address: Any) -> None:
    """Start to bring a line into the second-level cache. Only a hint: it never faults, whatever the address."""
    read, second_level, data = _I32(0), _I32(2), _I32(1)
    pointer = builder.inttoptr(address, _BYTE_POINTER)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, second_level, data)


@_emits(_address(types.int64))
def stack_words(builder: Any, count: Any) -> Any:
    """The address of `count` words that last until the calling function returns."""
    return builder.ptrtoint(builder.alloca(_I64, count), _I64)


@_emits(_line())
def zero_line(builder: Any) -> Any:
    return _LINE(None)


@_emits(_line(_line, _line, _line))
def absorb_line(builder: Any, sums: Any, words: Any, keys: Any) -> Any:
    """sums + lo32(x) * hi32(x) + x, where x = words ^ keys."""
    x = builder.xor(words, keys)
    low, high = builder.and_(x, _LINE([0xFFFFFFFF] * LINE_WORDS)), builder.lshr(x, _LINE([32] * LINE_WORDS))
    return builder.add(sums, builder.add(builder.mul(low, high), x))


@_emits(_word(_line))
def sum_line(builder: Any, line: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.add.v8i64", _I64, line)


@_emits(_line(types.int64))
def line_keys(builder: Any, first: Any) -> Any:
    """The keys of words `first` to `first + 7` of a row."""

    def splat(value: int) -> Any:
        return _LINE([value] * LINE_WORDS)

    base = builder.insert_element(_LINE(None), builder.mul(first, _I64(GOLDEN)), _I32(0))
    z = builder.shuffle_vector(base, base, ir.VectorType(_I32, LINE_WORDS)(None))
    z = builder.add(z, _LINE([(j + 1) * GOLDEN % 2**64 for j in range(LINE_WORDS)]))
    z = builder.mul(builder.xor(z, builder.lshr(z, splat(30))), splat(MIX_FIRST))
    z = builder.mul(builder.xor(z, builder.lshr(z, splat(27))), splat(MIX_SECOND))
    return builder.xor(z, builder.lshr(z, splat(31)))
