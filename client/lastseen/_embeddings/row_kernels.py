"""The Numba kernels of a `RowTable`. They use the CPU index's hash map, with one record for each embedding row."""

from typing import Any

import numpy as np

from lastseen_core.index.cpu_kernels import (
    PADDING,
    delete,
    fetch_record,
    found,
    hash_of,
    home,
    insert,
    look_ahead,
    prime,
)
from lastseen_core.index.intrinsics import AHEAD, kernel, prefetch
from lastseen_core.layout import ID, LAST_SEEN, LIVE, META

STAMP = LAST_SEEN
FREE = -(1 << 46)
"""The stamp of a row that no id has."""
_u = np.uint64


@kernel
def find(seed: int, buckets: Any, mask: int, records: Any, ids: Any, stamp: int) -> tuple[Any, Any]:
    """Each id's row or -1, and the places of those with none. Unless `stamp` is 0, the rows that are found get it."""
    hashes, rows = np.empty(len(ids) + PADDING, np.int64), np.empty(len(ids) + PADDING, np.int64)
    missed, misses = np.empty(len(ids), np.int64), 0
    for at in range(_u(len(ids))):
        hashes[at] = hash_of(seed, 0, ids[at])
    prime(buckets, mask, records, hashes, rows, 0)
    for at in range(len(ids)):
        look_ahead(buckets, mask, records, hashes, rows, at)
        row = rows[_u(at)] = found(buckets, mask, records, hashes[_u(at)], rows[_u(at)], 0, ids[_u(at)])
        if row < 0:
            missed[misses] = at
            misses += 1
        elif stamp:
            records[_u(row), STAMP] = stamp
    return rows[: len(ids)], missed[:misses]


@kernel
def pick(seed: int, buckets: Any, mask: int, records: Any, queue: Any, bound: int, wanted: int) -> tuple[Any, Any, Any]:
    """The first rows of the queue whose stamp is still within `bound`, those of them that are in use, and the rest."""
    rows, used, count, in_use, at = np.empty(wanted, np.int64), np.empty(wanted, np.int64), 0, 0, 0
    for row in queue[: min(wanted, AHEAD)]:
        fetch_record(records, np.int64(row))
    while count < wanted and at < len(queue):
        fetch_record(records, np.int64(queue[min(at + AHEAD, len(queue) - 1)]))
        row = rows[count] = used[in_use] = queue[at]
        prefetch(buckets, home(buckets, hash_of(seed, 0, records[row, ID])))  # for `assign`
        valid = records[row, STAMP] <= bound
        count, in_use, at = count + valid, in_use + (valid & (records[row, META] != 0)), at + 1
    return rows[:count], used[:in_use], queue[at:]


@kernel
def assign(seed: int, buckets: Any, mask: int, records: Any, ids: Any, rows: Any, stamp: int) -> Any:
    """Give each row to an id that has none, and return the ids that had them."""
    displaced, count = np.empty(len(rows), np.int64), 0
    for at in range(len(rows)):
        prefetch(buckets, home(buckets, hash_of(seed, 0, ids[min(at + AHEAD, len(rows) - 1)])))
        row = rows[at]
        if records[row, META]:
            displaced[count] = records[row, ID]
            count += 1
            delete(seed, buckets, mask, records, row)
        records[row, ID], records[row, STAMP], records[row, META] = ids[at], stamp, LIVE
        insert(buckets, mask, hash_of(seed, 0, ids[at]), row)
    return displaced[:count]


@kernel
def free(seed: int, buckets: Any, mask: int, records: Any, rows: Any) -> None:
    for row in rows:
        delete(seed, buckets, mask, records, row)
        records[row, ID], records[row, STAMP], records[row, META] = 0, FREE, 0


@kernel
def rank(records: Any, rows: Any, settled: int) -> Any:
    """Stamp these rows so that they go in this order, before any other. Returns the free rows, then these."""
    queue, size = np.empty(len(records), np.uint32), 0
    for row in range(1, len(records)):
        if records[row, STAMP] == FREE:
            queue[size] = row
            size += 1
        else:
            records[row, STAMP] = max(records[row, STAMP], 0)
    for at in range(len(rows)):
        if rows[at] > 0 and 0 <= records[rows[at], STAMP] <= settled:
            records[rows[at], STAMP], queue[size] = at - len(rows), rows[at]
            size += 1
    return queue[:size].copy()
