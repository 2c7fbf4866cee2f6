"""The Numba kernels of the CPU index.

The map is an array of buckets, each one cache line of 16 uint32s: 15 entries and a count of the ids that found
the bucket full and went on to the next. An entry is 0, or row + 1 in its low bits (`mask`) under a fingerprint
of the hash. One vector compare searches a bucket, the fingerprint spares nearly every needless visit to a record,
and the count lets removal leave no tombstone.

An id therefore costs two cache misses: its bucket, then its record. Each loop runs as a pipeline to hide both:
well before an id's turn its bucket is fetched, then its record, and then, if it overflowed, the record from the next
bucket. A miss that is not fetched ahead costs as much as twenty that are, so even the rare ones are.
"""

from typing import Any

import numpy as np

from lastseen_core.index.intrinsics import (
    AHEAD,
    LANES,
    distance,
    inline,
    kernel,
    lanes_within,
    lowest_bit,
    mix,
    prefetch,
)
from lastseen_core.layout import COUNT_SHIFT, ID, LAST_SEEN, LIVE, META, SCORE, TABLE_MASK
from lastseen_core.units import INT64_MAX, INT64_MIN

ENTRIES = LANES - 1
PADDING = 3 * AHEAD
_FURTHER = -2
_RING = 1 << (2 * AHEAD).bit_length()
"""Room for the hashes that a rebuild has worked out ahead."""

_ENTRY_BITS = (1 << ENTRIES) - 1
_u = np.uint64  # an unsigned index spares Numba's test for negative ones


@inline
def hash_of(seed: int, table: int, id_: int) -> Any:
    return np.int64(mix(_u(id_) ^ mix(seed + table)))


@inline
def home(buckets: Any, hashed: int) -> Any:
    """The first bucket to probe for a hash."""
    return np.int64(((_u(hashed) >> _u(32)) * _u(len(buckets) // LANES)) >> _u(32)) * LANES


@inline
def _next(buckets: Any, bucket: int) -> int:
    return bucket + LANES if bucket + LANES < len(buckets) else 0


@inline
def _matches(buckets: Any, mask: int, bucket: int, hashed: int) -> Any:
    return lanes_within(buckets, bucket, (hashed & ~mask) + 1, mask) & _ENTRY_BITS


@inline
def _row(buckets: Any, mask: int, place: int) -> Any:
    return (np.int64(buckets[_u(place)]) & mask) - 1


@inline
def _holds(records: Any, row: int, table: int, id_: int) -> Any:
    return records[_u(row), ID] == id_ and records[_u(row), META] & (LIVE | TABLE_MASK) == LIVE | table


@inline
def _locate(buckets: Any, mask: int, records: Any, hashed: int, table: int, id_: int) -> Any:
    """The place of an id's entry, or -1."""
    bucket = home(buckets, hashed)
    for _ in range(len(buckets) // LANES):
        matches = _matches(buckets, mask, bucket, hashed)
        while matches:
            place = bucket + lowest_bit(matches)
            if _holds(records, _row(buckets, mask, place), table, id_):
                return place
            matches &= matches - 1
        if buckets[_u(bucket + ENTRIES)] == 0:
            break
        bucket = _next(buckets, bucket)
    return -1


@inline
def insert(buckets: Any, mask: int, hashed: int, row: int) -> None:
    bucket = home(buckets, hashed)
    while True:
        empty = lanes_within(buckets, bucket, 0, 1) & _ENTRY_BITS
        if empty:
            buckets[_u(bucket + lowest_bit(empty))] = (hashed & ~mask) | (row + 1)
            return
        buckets[_u(bucket + ENTRIES)] += 1
        bucket = _next(buckets, bucket)


@inline
def fetch_record(records: Any, row: Any) -> None:
    prefetch(records, row * records.shape[1])
    prefetch(records, row * records.shape[1] + META)


@inline
def _fetch_matches(buckets: Any, mask: int, records: Any, bucket: int, hashed: int) -> Any:
    """Start fetching the records that a bucket may hold for a hash. Returns the first row, or why there is none."""
    matches = _matches(buckets, mask, bucket, hashed)
    if not matches:
        if not buckets[_u(bucket + ENTRIES)]:
            return -1
        prefetch(buckets, bucket + LANES)
        prefetch(buckets, bucket + 2 * LANES)
        return _FURTHER
    row = _row(buckets, mask, bucket + lowest_bit(matches))
    fetch_record(records, row)
    if matches & (matches - 1):
        prefetch(records, _row(buckets, mask, bucket + lowest_bit(matches & (matches - 1))) * records.shape[1] + 1)
    return row


@inline
def look_ahead(buckets: Any, mask: int, records: Any, hashes: Any, rows: Any, at: int) -> None:
    """Move three ids after `at` a stage on each, leaving their likely rows in `rows`. The arrays are padded for it."""
    prefetch(buckets, home(buckets, hashes[_u(at + 3 * AHEAD)]))
    hashed = hashes[_u(at + 2 * AHEAD)]
    rows[_u(at + 2 * AHEAD)] = _fetch_matches(buckets, mask, records, home(buckets, hashed), hashed)
    if at + AHEAD >= 0 and rows[_u(at + AHEAD)] == _FURTHER:
        hashed = hashes[_u(at + AHEAD)]
        rows[_u(at + AHEAD)] = _fetch_matches(buckets, mask, records, _next(buckets, home(buckets, hashed)), hashed)


@inline
def prime(buckets: Any, mask: int, records: Any, hashes: Any, rows: Any, start: int) -> None:
    """Fill the pipeline for a loop from `start` on."""
    for at in range(start, start + AHEAD):
        prefetch(buckets, home(buckets, hashes[_u(at)]))
    for at in range(start - 2 * AHEAD, start):
        look_ahead(buckets, mask, records, hashes, rows, at)


@inline
def resolve(buckets: Any, mask: int, records: Any, hashed: int, likely: int, table: int, id_: int) -> Any:
    if likely >= 0 and _holds(records, likely, table, id_):
        return likely
    place = _locate(buckets, mask, records, hashed, table, id_)
    return _row(buckets, mask, place) if place >= 0 else -1


@inline
def found(buckets: Any, mask: int, records: Any, hashed: int, likely: int, table: int, id_: int) -> Any:
    """As `resolve`, where no id has been inserted since the look ahead."""
    return -1 if likely == -1 else resolve(buckets, mask, records, hashed, likely, table, id_)


@kernel
def hash_keys(seed: int, tables: Any, offsets: Any, ids: Any, hashes: Any) -> None:
    for run in range(len(tables)):
        table = tables[run]
        for at in range(_u(offsets[run]), _u(offsets[run + 1])):
            hashes[at] = hash_of(seed, table, ids[at])


@kernel
def find(buckets: Any, mask: int, records: Any, tables: Any, offsets: Any, ids: Any, hashes: Any, rows: Any) -> None:
    prime(buckets, mask, records, hashes, rows, 0)
    for run in range(len(tables)):
        for at in range(offsets[run], offsets[run + 1]):
            look_ahead(buckets, mask, records, hashes, rows, at)
            rows[_u(at)] = found(buckets, mask, records, hashes[_u(at)], rows[_u(at)], tables[run], ids[_u(at)])


@inline
def _add_score(records: Any, row: Any, time: int, gain: float, per_tick: float) -> None:
    """Whichever is older, the score or the gain, decays to the time of the other."""
    before, score = records[row, LAST_SEEN], np.int64(records[row, SCORE]).view(np.float64)
    early, late = (score, gain) if before < time else (gain, score)
    left = np.exp2(distance(min(before, time), max(before, time)) * per_tick) if per_tick else 1.0
    records[row, SCORE] = np.float64(early * left + late).view(np.int64)


@kernel
def merge(
    buckets: Any,
    mask: int,
    records: Any,
    top: int,
    limit: int,
    free: Any,
    sizes: Any,
    tables: Any,
    offsets: Any,
    ids: Any,
    hashes: Any,
    timestamps: Any,
    counts: Any,
    count: int,
    gains: Any,
    half_lives: Any,
    rows: Any,
    start: int,
) -> tuple[int, int, int]:
    """Merge from `start` until the end, or until a new id finds no row below `limit`.

    Empty `timestamps`, `counts` or `gains` stand for none. With a negative `limit` and no `free` rows, new ids are
    passed over and get row -1. Returns where it stopped, the new top and the free rows left.
    """
    spare = len(free)
    prime(buckets, mask, records, hashes, rows, start)
    for run in range(len(tables)):
        table = tables[run]
        per_tick = -1 / half_lives[table] if len(gains) else 0.0
        for at in range(max(offsets[run], start), offsets[run + 1]):
            look_ahead(buckets, mask, records, hashes, rows, at)
            row = resolve(buckets, mask, records, hashes[_u(at)], rows[_u(at)], table, ids[_u(at)])
            if row < 0:
                if spare:
                    spare -= 1
                    row = free[spare]
                    fetch_record(records, free[max(spare - AHEAD // 2, 0)])
                elif top < limit:
                    row = top
                    top += 1
                elif limit < 0:
                    rows[_u(at)] = -1
                    continue
                else:
                    return at, top, spare
                insert(buckets, mask, hashes[_u(at)], row)
                records[_u(row), records.shape[1] - 1] = 0
                records[_u(row), ID] = ids[_u(at)]
                records[_u(row), LAST_SEEN] = INT64_MIN
                records[_u(row), META] = LIVE | table
                sizes[_u(table)] += 1
            rows[_u(at)] = row
            if len(gains):
                _add_score(records, _u(row), timestamps[_u(at)], gains[_u(at)], per_tick)
            if len(timestamps):
                records[_u(row), LAST_SEEN] = max(records[_u(row), LAST_SEEN], timestamps[_u(at)])
            records[_u(row), META] += (counts[_u(at)] if len(counts) else count) << COUNT_SHIFT
    return len(ids), top, spare


@inline
def _hash_row(seed: int, records: Any, row: int) -> Any:
    return hash_of(seed, records[_u(row), META] & TABLE_MASK, records[_u(row), ID])


@kernel
def rebuild(seed: int, buckets: Any, mask: int, records: Any) -> None:
    """Insert every live record into empty buckets."""
    hashes = np.empty(_RING, np.int64)
    for row in range(-2 * AHEAD, len(records)):
        later = row + 2 * AHEAD
        if later < len(records):
            hashes[later & (_RING - 1)] = _hash_row(seed, records, later)
            prefetch(buckets, home(buckets, hashes[later & (_RING - 1)]))
        if row >= 0 and records[_u(row), META]:
            insert(buckets, mask, hashes[row & (_RING - 1)], row)


@inline
def delete(seed: int, buckets: Any, mask: int, records: Any, row: int) -> None:
    """Take a live row out of the map. Its entry is known whole, so no other record is read."""
    hashed = _hash_row(seed, records, row)
    bucket = home(buckets, hashed)
    for _ in range(len(buckets) // LANES):
        entry = lanes_within(buckets, bucket, (hashed & ~mask) | (row + 1), 1) & _ENTRY_BITS
        if entry:
            buckets[_u(bucket + lowest_bit(entry))] = 0
            return
        buckets[_u(bucket + ENTRIES)] -= 1
        bucket = _next(buckets, bucket)


@kernel
def remove(seed: int, buckets: Any, mask: int, records: Any, sizes: Any, rows: Any) -> None:
    for at in range(len(rows)):
        if at + 2 * AHEAD < len(rows):
            fetch_record(records, rows[_u(at + 2 * AHEAD)])
            prefetch(buckets, home(buckets, _hash_row(seed, records, rows[_u(at + AHEAD)])))
        row = _u(rows[at])
        delete(seed, buckets, mask, records, rows[at])
        sizes[_u(records[row, META] & TABLE_MASK)] -= 1
        records[row, LAST_SEEN], records[row, META] = INT64_MAX, 0


@kernel
def older(records: Any, cutoffs: Any, rows: Any) -> int:
    """A block's rows are first compared with the latest cutoff alone, with no branch or store to wait for."""
    count, latest = 0, cutoffs.max() if len(cutoffs) else INT64_MIN
    for first in range(0, len(records), 32):
        bits: Any = 0
        for at in range(min(32, len(records) - first)):
            prefetch(records, (first + at + 256) * records.shape[1])
            bits |= np.int64(records[_u(first + at), LAST_SEEN] < latest) << at
        while bits:
            row, bits = _u(first + lowest_bit(bits)), bits & (bits - 1)
            if records[row, LAST_SEEN] < cutoffs[_u(records[row, META] & TABLE_MASK)]:
                rows[_u(count)] = row
                count += 1
    return count


@kernel
def histogram(records: Any, edges: Any, counts: Any) -> None:
    """Fill `counts` with the live records by table and by last seen.

    It takes a block at a time, so that comparing with each edge compiles to vector instructions.
    """
    times, cells = np.empty(512, np.int64), np.empty(512, np.int64)
    lanes = np.zeros((4, counts.size), np.int64)  # neighbours often share a cell; apart, they need not wait
    for first in range(0, len(records), len(times)):
        block = records[first : first + len(times)]
        size = _u(len(block))
        for at in range(size):
            prefetch(records, (first + np.int64(at) + 512) * records.shape[1])
            times[at] = block[at, LAST_SEEN]
            cells[at] = (block[at, META] & TABLE_MASK) * counts.shape[1]
        for edge in edges:
            for at in range(size):
                cells[at] += times[at] > edge
        for at in range(size):
            lanes[at & _u(3), _u(cells[at])] += block[at, META] != 0
    counts.reshape(-1)[:] = lanes[0] + lanes[1] + lanes[2] + lanes[3]
