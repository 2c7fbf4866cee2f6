"""The sample of ids from which advice is measured, and the visits that a combined batch carries for it.

An id is in the sample at a `shift` if its hash is among the lowest 1 in 2 ** shift, so a smaller sample is part of
every larger one. A visit is a stretch of one id's sightings with no gap longer than the shortest TTL that advice tries.
Combining keeps only an id's newest time, but its visits still show every gap that matters.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lastseen_core.columns import Array
from lastseen_core.index.intrinsics import distance, inline, kernel, mix
from lastseen_core.layout import END, PLACE, START

NO_VISITS: Array = np.empty((0, 3), np.int64)
ALL = np.uint64(2**64 - 1)
MOST_SAMPLED = 1 << 17

_SAMPLED_PER_TABLE, _FEWEST_SAMPLED = 1024, 1 << 15
_SPREAD = np.uint64(0xD1342543DE82EF95)
_BINS = 64
_u = np.uint64


def capacity(tables: int) -> int:
    """How many ids a partition samples, over all its tables. It is a power of two."""
    return min(1 << (max(_SAMPLED_PER_TABLE * tables, _FEWEST_SAMPLED) - 1).bit_length(), MOST_SAMPLED)


def thresholds(shifts: Array) -> Array:
    return ALL >> shifts.astype(_u)


def in_sample(ids: Array, shifts: Array) -> Array:
    return ids.view(_u) * _SPREAD + _SPREAD <= thresholds(shifts)


def halve_fullest(shifts: Array, sizes: Array) -> None:
    shifts += (3 * sizes >= 2 * sizes.max()) & (shifts < 63)


class Sampler:
    """A sender's choice of the ids whose visits it sends.

    It estimates how many ids it has sent for each table, and follows the service's rule with twice the room. So its
    sample holds the service's without a word between them. Where it does not, the service takes the smaller one.
    """

    shifts: Array
    """Those of the latest request's keys."""

    def __init__(self, shortest_ttl: int, partitions: int) -> None:
        self._near, self._partitions = shortest_ttl, partitions
        self._numbers: dict[str, int] = {}
        self._shifts = np.zeros(0, np.int64)
        self._lowest = np.ones((0, _BINS))  # each table's lowest hash in each bin, as a share of all hashes
        self._keys, self._tables = list[str](), self._shifts
        self._follow()

    def prepare(self, keys: list[str], table_of: Callable[[str], str]) -> Array:
        """Take the keys of the next request, and return their thresholds. They are mostly those of the last."""
        if keys != self._keys:
            numbers = [self._numbers.setdefault(table_of(key), len(self._numbers)) for key in keys]
            more = len(self._numbers) - len(self._shifts)
            self._keys, self._tables = keys, np.array(numbers, np.int64)
            self._shifts = np.append(self._shifts, np.zeros(more, np.int64))
            self._lowest = np.concatenate([self._lowest, np.ones((more, _BINS))]) if more else self._lowest
            self._follow()
        return self._thresholds

    def visits(self, offsets: Array, ids: Array, inverse: Array, times: Array, picked: Array) -> Array:
        """The visits of the `picked` sightings, which come key by key. Afterwards `shifts` may be a new array."""
        visits, grown = _visits(self._tables, offsets, ids, inverse, times, picked, self._near, self._lowest)
        room = 2 * min(capacity(len(self._shifts)) * self._partitions, MOST_SAMPLED)
        while grown and (sizes := _sizes(self._lowest, self._shifts)).sum() > room and self._shifts.max() < 63:
            halve_fullest(self._shifts, sizes)
            self._follow()
        return np.asarray(visits)

    def _follow(self) -> None:
        self.shifts = self._shifts[self._tables].astype(np.uint8)
        self._thresholds = thresholds(self.shifts)


@inline
def is_sampled(id_: int, threshold: Any) -> Any:
    return _u(id_) * _SPREAD + _SPREAD <= threshold


@inline
def add_visit(visits: Any, count: int, latest: Any, place: int, start: int, end: int, near: int) -> int:
    """Extend the place's latest visit if this one is `near` it, or else add a row. Returns the count of rows.

    `latest` needs no clearing, since an entry counts only if its row points back. Visits of one place may overlap.
    """
    row = latest[place]
    if 0 <= row < count and visits[row, PLACE] == place:
        first, last = visits[row, START], visits[row, END]
        if (start <= last or distance(last, start) <= _u(near)) and (end >= first or distance(end, first) <= _u(near)):
            visits[row, START], visits[row, END] = min(first, start), max(last, end)
            return count
    visits[count, START], visits[count, END], visits[count, PLACE], latest[place] = start, end, place, count
    return count + 1


@kernel
def _visits(
    numbers: Any, offsets: Any, ids: Any, inverse: Any, times: Any, picked: Any, near: int, lowest: Any
) -> tuple[Any, bool]:
    visits, latest = np.empty((len(picked), 3), np.int64), np.empty(len(ids), np.int32)
    count, key, grown = 0, 0, False
    for at in picked:
        count = add_visit(visits, count, latest, inverse[at], times[at], times[at], near)
    for row in range(count):
        while visits[row, PLACE] >= offsets[key + 1]:
            key += 1
        id_ = ids[visits[row, PLACE]]
        share, column = (_u(id_) * _SPREAD + _SPREAD) / 2.0**64, mix(id_) % _u(_BINS)
        if share < lowest[numbers[key], column]:
            lowest[numbers[key], column], grown = share, True
    return visits[:count].copy(), grown


@kernel
def _sizes(lowest: Any, shifts: Any) -> Any:
    """About how many ids each table has in the sample. A bin's lowest hash is exponential, cut off at the threshold."""
    sizes = np.empty(len(shifts))
    for table in range(len(shifts)):
        filled, total, scale = 0, 0.0, 2.0 ** shifts[table]
        for share in lowest[table]:
            filled += share * scale < 1
            total += min(share * scale, 1.0)
        sizes[table] = _BINS * filled / total
    return sizes
