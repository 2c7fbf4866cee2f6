"""The classes of `order="auto"`, and each record's. They are worked out on the host, for an index on any device."""

from typing import Any

import numpy as np

from lastseen_core.index.intrinsics import distance, inline, kernel, mix
from lastseen_core.layout import AGES, CLASSES, COUNT_SHIFT, COUNTS, ID, LAST_SEEN, META, TABLE_MASK
from lastseen_core.policy.sketch import count_of, fetch

_HALF_TRAINED = np.float32(2)
_u = np.uint64


@inline
def _scale(value: Any, size: int) -> Any:
    """About 1.5 * log2(1 + value), from the bits of a float, so that every machine gives the same."""
    bits = np.int64(np.float32(np.float32(value) + np.float32(1)).view(np.int32))
    return min(((bits - 0x3F800000) >> 8) * 3 >> 16, size - 1)


@inline
def _class(now: int, last_seen: int, total: int) -> Any:
    age = distance(last_seen, max(now, last_seen))
    return _scale(np.int64(min(age, _u(1 << 62))), AGES) * COUNTS + _scale(total, COUNTS)


@inline
def _discounted(rate: Any, count: int) -> Any:
    """An id's worth: its rate, less for a row that has had few sightings to learn from."""
    trained = np.float32(max(count, 1))
    return rate * trained / (trained + _HALF_TRAINED)


@inline
def _count(records: Any, row: Any) -> Any:
    return np.int64(_u(records[row, META]) >> _u(COUNT_SHIFT))


@kernel
def totals(records: Any, salts: Any, slots: Any) -> tuple[Any, Any]:
    """Each record's hash in the sketch, and its count with the one that it had when it was last evicted."""
    hashes, found = np.empty(len(records), np.uint64), np.empty(len(records), np.int64)
    for row in range(_u(len(records))):
        hashes[row] = mix(records[row, ID] + salts[_u(records[row, META] & TABLE_MASK)])
        found[row] = _count(records, row)
    for at in range(len(records) if len(slots) else 0):
        fetch(slots, hashes, at)
        found[_u(at)] += count_of(slots, hashes[_u(at)])
    return hashes, found


@kernel
def classes(times: Any, last_seen: Any, counts: Any) -> Any:
    found = np.empty(len(times), np.int64)
    for at in range(len(times)):
        found[at] = _class(times[at], last_seen[at], counts[at])
    return found


@kernel
def rates(records: Any, totals: Any, times: Any, places: Any, known: Any, discount: bool) -> Any:
    """The rate of each record's class or, with `discount`, its worth."""
    found = np.empty(len(records), np.float32)
    for row in range(_u(len(records))):
        table = _u(records[row, META] & TABLE_MASK)
        rate = known[_u(places[table] * CLASSES + _class(times[table], records[row, LAST_SEEN], totals[row]))]
        found[row] = _discounted(rate, _count(records, row)) if discount else rate
    return found


@kernel
def discounted(known: Any, counts: Any) -> Any:
    found = np.empty(len(known), np.float32)
    for at in range(len(known)):
        found[at] = _discounted(known[at], counts[at])
    return found
