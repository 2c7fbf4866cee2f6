"""Exact selection and ordering in many groups at once. A GPU sorts everything; the CPU sorts only what it must."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastseen_core.columns import Array
from lastseen_core.index.intrinsics import bit_length, distance, inline, kernel
from lastseen_core.layout import LAST_SEEN, META, TABLE_MASK

_MOST_KEYS, _DIGIT_BITS, _FEW = 3, 11, 16
_u = np.uint64


def lowest(groups: Tensor, quotas: Tensor, keys: Sequence[Tensor], *, in_order: bool = False) -> Tensor:
    """The places of the `quotas[g]` lowest members of each group `g`, group by group.

    The int64 `keys`, of which the first is the most significant, together never tie.
    """
    if groups.is_cpu:
        return torch.from_numpy(lowest_on_host(groups.numpy(), quotas.numpy(), [key.numpy() for key in keys], in_order))
    return lowest_by_sorting(groups, quotas, keys)


def lowest_by_sorting(groups: Tensor, quotas: Tensor, keys: Sequence[Tensor]) -> Tensor:
    order = (quotas > 0)[groups].nonzero().flatten()
    for key in reversed([groups, *keys]):
        order = order[key[order].argsort(stable=True)]
    own = groups[order]
    return order[torch.arange(len(own), device=own.device) - torch.searchsorted(own, own) < quotas[own]]


def lowest_on_host(groups: Array, quotas: Array, keys: Sequence[Array], in_order: bool = False) -> Array:
    groups, quotas, *keys = (np.require(column, np.int64, ["C", "W"]) for column in (groups, quotas, *keys))
    padded = (*keys, *[groups] * (_MOST_KEYS - len(keys)))  # so that it compiles once
    return np.asarray(_radix_select(groups, quotas, padded, len(keys), in_order))


def under(records: Tensor, priorities: Tensor, admitted: Tensor | None, thresholds: Tensor) -> Tensor:
    """Whether each record is live, and its priority and then its time are within `thresholds[table, admitted]`."""
    if records.is_cpu:
        flags = np.empty(0, bool) if admitted is None else admitted.numpy()
        return torch.from_numpy(_under(records.numpy(), priorities.numpy(), flags, thresholds.numpy()))
    return under_by_tensors(records, priorities, admitted, thresholds)


def under_by_tensors(records: Tensor, priorities: Tensor, admitted: Tensor | None, thresholds: Tensor) -> Tensor:
    meta = records[:, META]
    priority, time = thresholds[meta & TABLE_MASK, 1 if admitted is None else admitted.long()].unbind(1)
    return (meta != 0) & ((priorities < priority) | (priorities == priority) & (records[:, LAST_SEEN] <= time))


@kernel
def _under(records: Any, priorities: Any, admitted: Any, thresholds: Any) -> Any:
    flags = np.empty(len(records), np.bool_)
    for row in range(_u(len(records))):
        table, group = _u(records[row, META] & TABLE_MASK), _u(admitted[row] if len(admitted) else True)
        priority, time = thresholds[table, group, 0], thresholds[table, group, 1]
        tied = (priorities[row] == priority) & (records[row, LAST_SEEN] <= time)
        flags[row] = (records[row, META] != 0) & ((priorities[row] < priority) | tied)
    return flags


@inline
def _precedes(keys: Any, level: int, depth: int, place: int, other: int) -> Any:
    for later in range(level + 1, depth):
        if keys[later][_u(place)] != keys[later][_u(other)]:
            return keys[later][_u(place)] < keys[later][_u(other)]
    return False


@inline
def _insertion_sort(keys: Any, level: int, depth: int, places: Any, values: Any, start: int, stop: int) -> None:
    for first in range(start + 1, stop):
        place, value, at = places[_u(first)], values[_u(first)], first
        while at > start and value <= values[_u(at - 1)]:
            if value == values[_u(at - 1)] and not _precedes(keys, level, depth, place, places[_u(at - 1)]):
                break
            places[_u(at)], values[_u(at)] = places[_u(at - 1)], values[_u(at - 1)]
            at -= 1
        places[_u(at)], values[_u(at)] = place, value


@inline
def _deal(places: Any, values: Any, spare: Any, ends: Any, start: int, stop: int, low: int, high: int) -> Any:
    """Order a stretch by the leading digit of its range. Returns how many digits have their end in `ends`."""
    shift = _u(max(bit_length(distance(low, high)) - min(bit_length(stop - start), _DIGIT_BITS), 0))
    digits = np.int64(distance(low, high) >> shift) + 1
    for digit in range(digits):
        ends[digit] = 0
    for at in range(_u(start), _u(stop)):
        ends[distance(low, values[at]) >> shift] += 1
        spare[0, at], spare[1, at] = places[at], values[at]
    end = start
    for digit in range(digits):
        ends[digit], end = end, end + ends[digit]
    for at in range(_u(start), _u(stop)):
        own = distance(low, spare[1, at]) >> shift
        places[_u(ends[own])], values[_u(ends[own])] = spare[0, at], spare[1, at]
        ends[own] += 1
    return digits


@kernel
def _radix_select(groups: Any, quotas: Any, keys: Any, depth: int, in_order: bool) -> Any:
    """A radix sort from the leading digit. It leaves a stretch alone once its order cannot matter."""
    bounds, largest = np.zeros(len(quotas) + 2, np.int64), 0
    for group in groups:
        bounds[_u(group + 2)] += quotas[_u(group)] > 0
    for group in range(len(quotas)):
        largest = max(largest, bounds[group + 2])
        bounds[group + 2] += bounds[group + 1]
    order, taken = np.empty(bounds[-1], np.int64), 0
    for at in range(len(groups)):
        if quotas[_u(groups[at])] > 0:
            order[_u(bounds[_u(groups[at] + 1)])] = at
            bounds[_u(groups[at] + 1)] += 1
    values, spare = np.empty(largest, np.int64), np.empty((2, largest), np.int64)
    ends, stretches = np.empty(1 << _DIGIT_BITS, np.int64), np.empty((largest // _FEW + 1, 3), np.int64)
    for group in range(len(quotas)):
        places = order[bounds[group] : bounds[group + 1]]
        cut = max(min(quotas[group], len(places)), 0)
        stretches[0, 0], stretches[0, 1], stretches[0, 2], pending = 0, len(places), -1, 1
        while pending:
            pending -= 1
            start, stop, level = stretches[pending, 0], stretches[pending, 1], stretches[pending, 2]
            if start >= cut or (stop <= cut and not in_order):
                continue
            low = high = values[start]
            while True:
                for at in range(_u(start), _u(stop if level >= 0 else start)):
                    low, high = min(low, values[at]), max(high, values[at])
                if low < high or level + 1 == depth:
                    break
                level += 1
                key = keys[level]
                for at in range(_u(start), _u(stop)):
                    values[at] = key[_u(places[at])]
                low = high = values[start]
            unsorted = first = start
            for digit in range(_deal(places, values, spare, ends, start, stop, low, high) if low < high else 0):
                if ends[digit] - first > _FEW:
                    _insertion_sort(keys, level, depth, places, values, unsorted, first)
                    stretches[pending, 0], stretches[pending, 1], stretches[pending, 2] = first, ends[digit], level
                    pending, unsorted = pending + 1, ends[digit]
                first = ends[digit]
            _insertion_sort(keys, level, depth, places, values, unsorted, first)
        for at in range(cut):
            order[taken + at] = places[at]
        taken += cut
    return order[:taken]
