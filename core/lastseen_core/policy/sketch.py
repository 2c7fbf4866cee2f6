"""A sketch of the counts of ids that a partition no longer tracks, in two bytes a slot.

A slot holds one id's fingerprint and its count. When ids meet in a slot, the occupant's count wears down and the
larger stays, as in HeavyKeeper (Gong and others, ATC 2018). So a count is at times too low, and about one id in a
thousand finds another's. The hash is fixed and writes commute, so the slots depend only on what the rounds took.
"""

from typing import Any

import numpy as np

from lastseen_core.columns import Array
from lastseen_core.index.cpu import pages
from lastseen_core.index.intrinsics import AHEAD, inline, kernel, prefetch

EXACT_UP_TO = 40
"""Larger counts are rounded down, by up to a quarter."""

_FEWEST_SLOTS = 1 << 17
_COUNTS = np.array([*range(EXACT_UP_TO), *(round(EXACT_UP_TO * (4 / 3) ** step) for step in range(64 - EXACT_UP_TO))])
_PRINT_BITS = 10
"""A slot is the count's place in _COUNTS, above a fingerprint of this many bits."""
_PRINT = (1 << _PRINT_BITS) - 1
_u = np.uint64


class Sketch:
    """It is on the host, and takes no memory until something is written."""

    def __init__(self) -> None:
        self.slots: Array = np.zeros(0, np.uint16)

    def reserve(self, slots: int) -> None:
        """Grow to a power of two that is at least this. Each count is then in all the slots that its id could have."""
        if (size := 1 << (max(slots, _FEWEST_SLOTS) - 1).bit_length()) > len(self.slots):
            before, self.slots = self.slots, pages(size, np.uint16)
            if len(before):
                self.slots.reshape(-1, len(before))[:] = before

    def write(self, hashes: Array, counts: Array) -> None:
        _write(self.slots, hashes, counts)

    def merge(self, size: int, start: int, part: Array) -> None:
        """Take in the slots from `start` on of a sketch of this size, keeping the larger counts."""
        self.reserve(size)
        own = self.slots.reshape(-1, size)[:, start : start + len(part)]
        np.maximum(own, part, out=own)


@inline
def _place(slots: Any, hashed: Any) -> Any:
    return hashed & _u(len(slots) - 1)


@inline
def _print(hashed: Any) -> Any:
    return np.int64(hashed >> _u(64 - _PRINT_BITS))


@inline
def fetch(slots: Any, hashes: Any, at: int) -> None:
    """Start fetching the slot of a hash some way after this one."""
    prefetch(slots, np.int64(_place(slots, hashes[_u(min(at + AHEAD, len(hashes) - 1))])))


@inline
def count_of(slots: Any, hashed: Any) -> Any:
    held = np.int64(slots[_place(slots, hashed)])
    return _COUNTS[_u((held >> _PRINT_BITS) * (held & _PRINT == _print(hashed)))]


@kernel
def _write(slots: Any, hashes: Any, counts: Any) -> None:
    """Each occupant wears down once however many ids come for its slot, so their order does not matter."""
    worn: Any = np.empty(len(hashes), np.uint16)
    for at in range(len(hashes)):
        fetch(slots, hashes, at)
        worn[at] = max(np.int64(slots[_place(slots, hashes[at])]) - _PRINT - 1, 0)
    for at in range(len(hashes)):
        slots[_place(slots, hashes[at])] = worn[at]
    for at in range(len(hashes)):
        place, level = _place(slots, hashes[at]), min(counts[at], EXACT_UP_TO)
        while level + 1 < len(_COUNTS) and _COUNTS[level + 1] <= counts[at]:
            level += 1
        slots[place] = max(np.int64(slots[place]), level << _PRINT_BITS | _print(hashes[at]))
