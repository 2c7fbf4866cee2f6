"""What each TTL would cost: how often ids come back after a gap longer than it.

The tables forget evicted ids, so this keeps a shadow that forgets nothing, of a sample chosen by hash. A table starts
with every id in the sample. Whenever the shadow is full, the fullest tables halve their share, and each later
return there stands for twice as many. The sample depends only on the log, so recovery arrives at the same figures.

A batch is taken as visits in time order, whatever its own order. A visit that ends long before its id's last sighting
may have been a return, or been followed by one. The shadow no longer knows, and tallies it as uncertain.
"""

import bisect
from collections.abc import Mapping
from typing import Any

import numpy as np

from lastseen_core.batch import sampling
from lastseen_core.batch.sampling import ALL, add_visit, is_sampled
from lastseen_core.batch.sightings import Batch
from lastseen_core.batch.traffic import FIRST, KEY, LAST
from lastseen_core.columns import Array
from lastseen_core.index.intrinsics import distance, inline, kernel, mix
from lastseen_core.layout import END, PLACE, START
from lastseen_core.units import INT64_MAX, INT64_MIN
from lastseen_core.wire import Document

_ID, _LAST_SEEN, _TABLE, _SOON = range(4)  # _TABLE is the number + 1; a return until _SOON undid an eviction
_SHIFT, _SIGHTINGS, _CAME_BACK, _GAPS = range(4)  # one id in 2 ** _SHIFT is sampled; a column per TTL from _GAPS on
_UNCERTAIN = 2  # arrivals are the FIRST and LAST time counted, and from here a column per TTL
_FULL = -1
_u = np.uint64


class Returns:
    """The sample of ids, and each table's tallies of sightings and of gaps between them."""

    _room: int

    def __init__(self, ttls: list[int], seed: int) -> None:
        self.ttls, self._seed = np.array(ttls, np.int64), seed
        self._tallies = np.zeros((0, _GAPS + len(ttls)), np.int64)
        self._arrivals = np.zeros((0, _UNCERTAIN + len(ttls)), np.int64)
        self._fill(np.empty((0, 4), np.int64), 64)

    def observe(self, numbers: Array, batch: Batch, counted: bool) -> None:
        self._cover(int(numbers.max(initial=-1)) + 1)
        runs = _frozen(numbers, batch.offsets)
        if counted:
            _add_sightings(self._tallies, self._arrivals, *_frozen(numbers, batch.sightings(), batch.traffic.coverage))
            self._doubt_counts(numbers, batch)
        if batch.shifts is not None and (batch.shifts > self._tallies[numbers, _SHIFT]).any():
            np.maximum.at(self._tallies[:, _SHIFT], numbers, batch.shifts)
            self._thin(self._sample())
        visits = self._visits(runs, batch)
        _tally(self._slots, self._tallies, self._arrivals, self.ttls, visits, counted)

    def evicted(self, numbers: Array, offsets: Array, ids: Array, soon: list[int]) -> None:
        """An id that is seen again by `soon[i]` for its table `numbers[i]` counts as having come back."""
        self._cover(int(numbers.max(initial=-1)) + 1)
        runs = _frozen(numbers, offsets, ids, np.array(soon, np.int64))
        _mark(self._slots, self._seed, self._tallies, *runs)

    def clamp(self, now: int) -> None:
        for times in self._slots[:, _LAST_SEEN], self._arrivals[:, LAST]:
            np.minimum(times, now, out=times)

    def periods(self, tables: int) -> Array:
        """Each table's first and last time among the sightings counted here. With none, the first is the later."""
        self._cover(tables)
        return self._arrivals[:, :_UNCERTAIN]

    def tallies(self, tables: int) -> dict[str, Array]:
        """Each field has a row per table. `returns` has a column per TTL."""
        self._cover(tables)
        columns = {"shift": _SHIFT, "events": _SIGHTINGS, "came_back": _CAME_BACK}
        totals = {name: self._tallies[:, column].copy() for name, column in columns.items()}
        return totals | {"returns": _longer(self._tallies[:, _GAPS:])}

    def report(self, tables: int, now: int) -> dict[str, Array]:
        """The tallies, and from the sample: the ids ever seen, and those that each TTL would keep at `now`."""
        report, sample = self.tallies(tables), self._sample()
        owners, shift = sample[:, _TABLE] - 1, report["shift"]
        young = [sample[:, _LAST_SEEN] >= now - ttl for ttl in self.ttls.tolist()]
        kept = np.stack([np.bincount(owners[flags], minlength=tables) for flags in young], axis=1)
        sampled = np.bincount(owners, minlength=tables)
        report["uncertain"] = _longer(self._arrivals[:, _UNCERTAIN:])
        return report | {"sampled": sampled, "distinct": sampled << shift, "kept": kept << shift[:, None]}

    def save(self) -> Document:
        copies = {"tallies": self._tallies.copy(), "arrivals": self._arrivals.copy(), "sample": self._sample()}
        return {"ttls": self.ttls, "slots": len(self._slots), **copies}

    def load(self, saved: Mapping[str, Any], tables: int) -> None:
        """Take what `save` gave for up to this many tables, or raise ValueError and stay as before."""
        ttls, slots = saved["ttls"].astype(np.int64), saved["slots"]
        tallies = saved["tallies"].astype(np.int64).reshape(-1, _GAPS + len(ttls))
        arrivals = _no_arrivals(len(tallies), len(ttls))
        arrivals[tallies[:, _SIGHTINGS] > 0, :_UNCERTAIN] = INT64_MIN, INT64_MAX  # 0.1.0 kept none
        arrivals = saved.get("arrivals", arrivals).astype(np.int64).reshape(arrivals.shape)
        sample = saved["sample"].astype(np.int64).reshape(-1, 4)
        owners, shifts = sample[:, _TABLE], tallies[:, _SHIFT]
        fits = ttls.ndim == 1 and max(2 * len(sample), 64) <= slots <= 2 * sampling.MOST_SAMPLED
        known = len(tallies) <= tables and ((owners > 0) & (owners <= len(tallies))).all()
        if not (fits and slots.bit_count() == 1 and known and ((shifts >= 0) & (shifts < 64)).all()):
            raise ValueError("the sample of returns does not fit its tables")
        self.ttls, self._tallies, self._arrivals = ttls, tallies, arrivals
        self._fill(sample, slots)

    def _visits(self, runs: list[Array], batch: Batch) -> Array:
        """The batch's visits of sampled ids, each with its slot, which a new id is given. An id's come in order."""
        gather, given = (_of_sightings, batch.times()) if batch.visits is None else (_of_visits, batch.visits)
        tables, offsets, ids, given = *runs, *_frozen(batch.values, given)
        visits = np.empty((len(given), 3), np.int64)
        near = int(self.ttls[0]) if len(self.ttls) else INT64_MAX
        while True:
            state = self._slots, self._seed, self._room, self._tallies, self._latest, near
            count, self._room = gather(*state, tables, offsets, ids, given, visits)
            if count != _FULL:
                break
            self._make_room()
        if not _in_order(visits[:count], self._latest):
            visits = visits[visits[:count, START].argsort()]
            count = _join(visits, self._latest, near)
        return visits[:count]

    def _doubt_counts(self, numbers: Array, batch: Batch) -> None:
        """In a batch that was combined without visits, any sighting but an id's newest may hide a return."""
        if batch.visits is not None or batch.counts is None or (newest := batch.newest) is None:
            return
        if passed := bisect.bisect_left(self.ttls.tolist(), newest - int(batch.spans[0, 0])):
            hidden = np.diff(np.append(0, (batch.occurrences() - 1).clip(0).cumsum())[batch.offsets])
            np.add.at(self._arrivals[:, _UNCERTAIN + passed - 1], numbers, hidden)

    def _sample(self) -> Array:
        return self._slots.compress(self._slots[:, _TABLE] > 0, 0)

    def _cover(self, tables: int) -> None:
        if (more := tables - len(self._tallies)) > 0:
            self._tallies = np.pad(self._tallies, ((0, more), (0, 0)))
            self._arrivals = np.concatenate([self._arrivals, _no_arrivals(more, len(self.ttls))])

    def _make_room(self) -> None:
        sample, shifts = self._sample(), self._tallies[:, _SHIFT]
        if len(self._slots) < 2 * sampling.capacity(len(shifts)):
            return self._fill(sample, 2 * len(self._slots))
        sampling.halve_fullest(shifts, np.bincount(sample[:, _TABLE] - 1, minlength=len(shifts)))
        self._thin(sample)

    def _thin(self, sample: Array) -> None:
        kept = sampling.in_sample(sample[:, _ID], self._tallies[sample[:, _TABLE] - 1, _SHIFT])
        self._fill(sample.compress(kept, 0), len(self._slots))

    def _fill(self, sample: Array, slots: int) -> None:
        self._slots, self._room = np.zeros((slots, 4), np.int64), slots // 2 - len(sample)
        self._latest = np.zeros(slots, np.int32)
        _enter(self._slots, self._seed, sample)


def _no_arrivals(tables: int, ttls: int) -> Array:
    return np.tile(np.array([INT64_MAX, INT64_MIN] + [0] * ttls, np.int64), (tables, 1))


def _longer(tallies: Array) -> Array:
    """From the gaps that passed each TTL and no more, to all that passed it."""
    return tallies[:, ::-1].cumsum(1)[:, ::-1]


def _frozen(*arrays: Array) -> list[Array]:
    """Numba compiles apart for read-only arrays, and stored batches are. So make them all read-only."""
    return [np.asarray(np.ascontiguousarray(array, np.int64).data.toreadonly()) for array in arrays]


@inline
def _next_sampled(ids: Any, at: int, stop: int, threshold: Any) -> int:
    """Most ids of a large table are passed over, so eight share a branch."""
    while at + 8 <= stop and threshold < ALL >> _u(3):
        found = False
        for ahead in range(8):
            found |= is_sampled(ids[_u(at + ahead)], threshold)
        if found:
            break
        at += 8
    while at < stop and not is_sampled(ids[_u(at)], threshold):
        at += 1
    return at


@inline
def _slot(slots: Any, seed: int, table: int, id_: int) -> Any:
    """Where an id is, or would go."""
    slot = np.int64(mix(mix(id_ ^ seed) + _u(table)) & _u(len(slots) - 1))
    while slots[slot, _TABLE] and (slots[slot, _ID] != id_ or slots[slot, _TABLE] != table + 1):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@inline
def _occupy(slots: Any, slot: int, table: int, id_: int) -> None:
    """A new id has the least last seen until its first visit is tallied."""
    slots[slot, _ID], slots[slot, _TABLE] = id_, table + 1
    slots[slot, _LAST_SEEN], slots[slot, _SOON] = INT64_MIN, INT64_MIN


@inline
def _passed(ttls: Any, earlier: int, later: int) -> int:
    """How many of the TTLs the gap is longer than."""
    passed = 0
    while earlier < later and passed < len(ttls) and distance(earlier, later) > _u(ttls[passed]):
        passed += 1
    return passed


@kernel
def _enter(slots: Any, seed: int, sample: Any) -> None:
    for row in range(len(sample)):
        slot = _slot(slots, seed, sample[row, _TABLE] - 1, sample[row, _ID])
        for column in range(4):
            slots[slot, column] = sample[row, column]


@kernel
def _add_sightings(tallies: Any, arrivals: Any, tables: Any, sightings: Any, coverage: Any) -> None:
    for run in range(len(tables)):
        tallies[tables[run], _SIGHTINGS] += sightings[run]
    for row in range(len(coverage)):
        table = tables[coverage[row, KEY]]
        arrivals[table, FIRST] = min(arrivals[table, FIRST], coverage[row, FIRST])
        arrivals[table, LAST] = max(arrivals[table, LAST], coverage[row, LAST])


@kernel
def _of_sightings(
    slots: Any, seed: int, room: int, tallies: Any, latest: Any, near: int,
    tables: Any, offsets: Any, ids: Any, times: Any, visits: Any,
) -> tuple[int, int]:  # fmt: skip
    """Fill `visits`. Returns their count, or _FULL if a new id found no room, and the room left."""
    count = 0
    for run in range(len(tables)):
        threshold, stop = ALL >> _u(tallies[tables[run], _SHIFT]), offsets[run + 1]
        at = _next_sampled(ids, offsets[run], stop, threshold)
        while at < stop:
            slot = _slot(slots, seed, tables[run], ids[at])
            if not slots[slot, _TABLE]:
                if not room:
                    return _FULL, room
                _occupy(slots, slot, tables[run], ids[at])
                room -= 1
            count = add_visit(visits, count, latest, slot, times[at], times[at], near)
            at = _next_sampled(ids, at + 1, stop, threshold)
    return count, room


@kernel
def _of_visits(
    slots: Any, seed: int, room: int, tallies: Any, latest: Any, near: int,
    tables: Any, offsets: Any, ids: Any, given: Any, visits: Any,
) -> tuple[int, int]:  # fmt: skip
    """As `_of_sightings`, from the visits that a combined batch brought."""
    count, run = 0, 0
    for row in range(len(given)):
        at = given[row, PLACE]
        run = run if at >= offsets[run] else 0
        while at >= offsets[run + 1]:
            run += 1
        if is_sampled(ids[at], ALL >> _u(tallies[tables[run], _SHIFT])):
            slot = _slot(slots, seed, tables[run], ids[at])
            if not slots[slot, _TABLE]:
                if not room:
                    return _FULL, room
                _occupy(slots, slot, tables[run], ids[at])
                room -= 1
            count = add_visit(visits, count, latest, slot, given[row, START], given[row, END], near)
    return count, room


@kernel
def _in_order(visits: Any, latest: Any) -> bool:
    """Whether each id's visits start one after another. It uses up `latest`."""
    for row in range(len(visits) - 1, -1, -1):
        if visits[row, START] > visits[latest[visits[row, PLACE]], START]:
            return False
        latest[visits[row, PLACE]] = row
    return True


@kernel
def _join(visits: Any, latest: Any, near: int) -> int:
    """Join the overlapping ones among visits that are in order, in place. Returns how many are left."""
    count = 0
    for row in range(len(visits)):
        count = add_visit(visits, count, latest, visits[row, PLACE], visits[row, START], visits[row, END], near)
    return count


@kernel
def _tally(slots: Any, tallies: Any, arrivals: Any, ttls: Any, visits: Any, counted: bool) -> None:
    for row in range(len(visits)):
        start, end, slot = visits[row, START], visits[row, END], visits[row, PLACE]
        table, last_seen = slots[slot, _TABLE] - 1, slots[slot, _LAST_SEEN]
        weight = 1 << tallies[table, _SHIFT]
        if end > last_seen:
            passed = _passed(ttls, last_seen, start)
            if passed and last_seen != INT64_MIN:
                tallies[table, _GAPS + passed - 1] += weight
            tallies[table, _CAME_BACK] += weight * (max(start, last_seen + 1) <= slots[slot, _SOON])
            slots[slot, _LAST_SEEN], slots[slot, _SOON] = end, INT64_MIN
        elif counted:
            passed = _passed(ttls, end, last_seen)
            if passed:
                arrivals[table, _UNCERTAIN + passed - 1] += weight


@kernel
def _mark(slots: Any, seed: int, tallies: Any, tables: Any, offsets: Any, ids: Any, until: Any) -> None:
    for run in range(len(tables)):
        threshold = ALL >> _u(tallies[tables[run], _SHIFT])
        for at in range(offsets[run], offsets[run + 1]):
            if is_sampled(ids[at], threshold):
                slots[_slot(slots, seed, tables[run], ids[at]), _SOON] = until[run]
