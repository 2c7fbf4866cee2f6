"""Conversion of users' numbers (lists, arrays, single values) into exact one-dimensional arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lastseen_core.errors import InvalidInput, brief
from lastseen_core.units import INT64_MAX, INT64_MIN

Array = NDArray[Any]


def integers(values: object, field: str, *, low: int = INT64_MIN, high: int = INT64_MAX) -> Array:
    """Whole numbers from `low` to `high`. An array keeps its integer type, which int64 can always hold."""
    if isinstance(values, list):
        _check_kinds(values, {int}, field, "integers")
        try:
            values = np.array(values, np.int64)
        except OverflowError:
            worst = max(values) if max(values) > INT64_MAX else min(values)
            raise InvalidInput(f"{field} holds {worst}, which is outside int64") from None
    array = _vector(values, field)
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise InvalidInput(f"{field} has type {array.dtype}; it must hold integers")
    possible = np.iinfo(array.dtype)
    if possible.min < low and (least := int(array.min())) < low:
        raise InvalidInput(f"{field} holds {least}; the least allowed is {low}")
    if possible.max > high and (most := int(array.max())) > high:
        raise InvalidInput(f"{field} holds {most}; the most allowed is {high}")
    return array.view(np.int64) if array.dtype == np.uint64 else array


def ids(values: object, field: str = "ids") -> Array:
    return np.ascontiguousarray(integers(values, field), np.int64)


def times(values: object, field: str) -> Array:
    """Timestamps as integers. Floats are floored, unless they are too large to tell neighbouring ticks apart."""
    if isinstance(values, list):
        if float in _check_kinds(values, {int, float}, field, "numbers"):
            times(np.array([value for value in values if type(value) is float]), field)
            values = [math.floor(value) for value in values]
    elif isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size:
        largest, bits = float(np.abs(values).max()), np.finfo(values.dtype).nmant + 1
        if not math.isfinite(largest):
            raise InvalidInput(f"{field} holds {largest}; a time must be a finite number")
        if largest > 2**bits:
            raise InvalidInput(
                f"{field} holds {largest:.0f} as {values.dtype}, which is exact only up to 2^{bits}: "
                "precision is already lost; keep times in int64 from the start"
            )
        values = np.floor(values).astype(np.int64)
    return integers(values, field)


def reals(values: object, field: str, *, high: float = 1e18) -> Array:
    """Numbers from 0 to `high`, as float64. True and false are 1 and 0."""
    if isinstance(values, list):
        _check_kinds(values, {int, float, bool}, field, "numbers")
        values = np.array(values, np.float64)
    array = _vector(values, field).astype(np.float64, copy=False)
    if len(bad := array[~((array >= 0) & (array <= high))]):
        raise InvalidInput(f"{field} holds {bad[0]}; it must hold numbers from 0 to {high:g}")
    return array


def numbers(values: object, field: str) -> Any:
    """Any numbers, for a column of which only the length matters."""
    if isinstance(values, list):
        _check_kinds(values, {int, float}, field, "numbers")
        return values
    return _vector(values.ravel() if isinstance(values, np.ndarray) else values, field)


def narrowed(values: Array) -> tuple[int, Array]:
    """A base, and each value's distance above it in the narrowest type that holds them all."""
    if not len(values):
        return 0, values
    base = int(values.min())
    dtype = np.min_scalar_type(int(values.max()) - base)
    if dtype == np.uint64:
        return 0, values
    return base, np.subtract(values, base, out=np.empty(len(values), dtype), casting="unsafe")


def widened(base: int, values: Array) -> Array:
    """The int64 values that `narrowed` was given."""
    return np.add(values, base, dtype=np.int64) if base else np.ascontiguousarray(values, np.int64)


def _check_kinds(values: list[Any], allowed: set[type], field: str, what: str) -> set[type]:
    if not (kinds := set(map(type, values))) <= allowed:
        at = next(at for at, value in enumerate(values) if type(value) not in allowed)
        raise InvalidInput(f"{field}[{at}] is {brief(values[at])}; {field} must hold {what}")
    return kinds


def _vector(values: object, field: str) -> Array:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        raise InvalidInput(f"{field} is {brief(values)}; it must be a list of numbers")
    if values.ndim != 1:
        raise InvalidInput(f"{field} has shape {list(values.shape)}; it must have one dimension")
    return values


def distinct(ids: Array) -> Array:
    """Each id once, ascending. Recent releases of `np.unique` hash first, which takes several times as long."""
    ordered = ids.copy()
    ordered.sort()
    first = np.empty(len(ids), bool)
    first[:1] = True
    np.not_equal(ordered[1:], ordered[:-1], first[1:])
    return ordered.compress(first)
