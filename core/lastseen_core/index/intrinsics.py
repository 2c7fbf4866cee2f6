"""What the CPU kernels need and Numba lacks, as portable LLVM operations."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])
LANES = 16
AHEAD = 48
"""How many ids before its turn an id's memory is fetched. With fewer, the core still waits."""

_i32, _i64 = ir.IntType(32), ir.IntType(64)


def kernel(function: F) -> F:
    """Compile on first call, keep the result on disk, and release the GIL while running."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # neither the install nor the user's cache folder can be written
        compiled.enable_caching()
    return cast(F, compiled)


def inline(function: F) -> F:
    """Compile a function to be inlined in kernels. Without reference counts, passing it arrays costs nothing."""
    return cast(F, numba.njit(forceinline=True, error_model="numpy", _nrt=False)(function))


@inline
def mix(value: Any) -> Any:
    """Scramble 64 bits, one to one, so that each input bit reaches each output bit."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return bits ^ (bits >> np.uint64(32))


@inline
def distance(low: int, high: int) -> Any:
    """`high - low`, unsigned. The compiler assumes that a signed difference never wraps."""
    return np.uint64(high) - np.uint64(low)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


def _prefetch(typing: Any, array: Any, place: Any) -> Any:
    """Start fetching the cache line that holds element `place` of the flattened array. Any place is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _i32, _i32, _i32])
        call = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        builder.call(call, [address, _i32(0), _i32(3), _i32(1)])

    return types.void(array, types.int64), emit


def _lanes_within(typing: Any, array: Any, place: Any, low: Any, span: Any) -> Any:
    """A mask of the lanes that lie in a range.

    Bit `i` tells whether `low <= array[place + i] < low + span`, for 16 uint32s in one vector compare.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(_i32, LANES)

        def spread(value: Any) -> Any:
            first = builder.insert_element(vector(ir.Undefined), builder.trunc(value, _i32), _i32(0))
            return builder.shuffle_vector(first, first, vector([0] * LANES))

        address = builder.bitcast(_address(context, builder, signature, arguments), vector.as_pointer())
        distance = builder.sub(builder.load(address, align=4), spread(arguments[2]))
        within = builder.icmp_unsigned("<", distance, spread(arguments[3]))
        return builder.zext(builder.bitcast(within, ir.IntType(LANES)), _i64)

    return types.int64(array, types.int64, types.int64, types.int64), emit


def _lowest_bit(typing: Any, bits: Any) -> Any:
    """The place of the lowest set bit."""
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.cttz(arguments[0], cgutils.false_bit)


def _bit_length(typing: Any, bits: Any) -> Any:
    """How many bits an unsigned number has."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(_i64(64), builder.ctlz(arguments[0], cgutils.false_bit))

    return types.int64(types.uint64), emit


prefetch = intrinsic(_prefetch)
lanes_within = intrinsic(_lanes_within)
lowest_bit = intrinsic(_lowest_bit)
bit_length = intrinsic(_bit_length)
