"""The most rows that each TTL keeps at once, exactly, without putting the log in time order.

Under a TTL, a row is born at a sighting whose gap to the id's previous one exceeds it, and dies one TTL after a
sighting whose gap to the next one does. A gap's *rank* is the number of TTLs that it exceeds, so one list of births
and one of deaths serve all TTLs. The rows kept at time t are the births up to t less the deaths marked before t - TTL.

Counting both lists in cells of time gives a ceiling for each cell. The cells with the highest ceilings are then read
back and counted exactly, until no other cell could beat the best so far. One pass is nearly always enough.
"""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lastseen_service.logs.columns import Ints
from lastseen_service.logs.source import Mask
from lastseen_service.logs.spill import Scratch

Ranks: TypeAlias = NDArray[np.uint8]

_EVENTS_PER_CELL = 128
_MOST_COUNTERS = 1 << 22
_MARKS_PER_PASS = 1 << 21


class Marks:
    """Times from 0 to `span` with their ranks: on disk, and counted by cell."""

    def __init__(self, scratch: Scratch, span: int, ttl_count: int, events: int) -> None:
        cells = max(min(events // _EVENTS_PER_CELL, _MOST_COUNTERS // (ttl_count + 1)), 1)
        self.shift = (span // cells).bit_length()
        self.cells = (span >> self.shift) + 1
        self._counts = np.zeros((self.cells, ttl_count + 1), np.int64)
        self._scratch, self._lock = scratch, threading.Lock()
        self._pieces: list[tuple[int, int, int]] = []
        self._loaded = np.empty(0, np.int64), np.empty(0, np.uint8)

    def add(self, times: Ints, ranks: Ranks) -> None:
        if not len(times):
            return
        slots = (times >> self.shift) * self._counts.shape[1] + ranks
        self._pieces.append((self._scratch.write(times), self._scratch.write(ranks), len(times)))
        with self._lock:
            np.add.at(self._counts.reshape(-1), slots, 1)

    def before(self, rank: int) -> Ints:
        """For each cell and the end, how many marks above `rank` come before it. No marks can be added after."""
        counts: Ints = self._running[rank + 1]
        return counts

    @cached_property
    def _running(self) -> Ints:
        running = np.zeros((self._counts.shape[1], self.cells + 1), np.int64)
        running[:, 1:] = self._counts.T
        del self._counts
        np.cumsum(running[::-1], axis=0, out=running[::-1])
        return np.cumsum(running, axis=1, out=running)

    def load(self, cells: Mask) -> None:
        """Bring the marks in these cells into memory, in place of any loaded before."""
        found = []
        for times_at, ranks_at, length in self._pieces:
            times = self._scratch.read(times_at, length, np.int64)
            wanted = np.flatnonzero(cells.take(times >> self.shift))
            found.append((times[wanted], self._scratch.read(ranks_at, length, np.uint8)[wanted]))
        times, ranks = np.concatenate([t for t, _ in found]), np.concatenate([r for _, r in found])
        order = np.argsort(times)
        self._loaded = times[order], ranks[order]

    def up_to(self, rank: int, times: Ints) -> Ints:
        """How many marks above `rank` are at or before these times, each of which is in a loaded cell or below 0."""
        marks, cells = self.above(rank), times.clip(0) >> self.shift
        within = np.searchsorted(marks, times, "right") - np.searchsorted(marks, cells << self.shift)
        return self.before(rank)[cells] + within

    def above(self, rank: int) -> Ints:
        """The loaded marks above `rank`, in order."""
        return self._loaded[0].compress(self._loaded[1] > rank)


def peaks(births: Marks, deaths: Marks, ttls: Sequence[int]) -> list[int]:
    shift, cells = births.shift, births.cells
    starts = np.arange(cells) << shift
    sizes = np.diff(births.before(0)) + 2 * np.diff(deaths.before(0))
    best = [0] * len(ttls)
    open_cells = np.ones((len(ttls), cells), bool)
    while True:
        picks = {}
        birth_cells, death_cells = np.zeros(cells, bool), np.zeros(cells + 1, bool)
        for rank, ttl in enumerate(ttls):
            born, died = births.before(rank), deaths.before(rank)
            lagging = (starts - ttl - 1).clip(0) >> shift
            ceilings = born[1:] - died[lagging]
            hopeful = np.flatnonzero(open_cells[rank] & (ceilings > best[rank]) & (born[1:] > born[:-1]))
            if len(hopeful):
                hopeful = hopeful[np.argsort(-ceilings[hopeful])]
                affordable = np.searchsorted(np.cumsum(sizes[hopeful]), _MARKS_PER_PASS // len(ttls))
                picks[rank] = picked = hopeful[: affordable + 1]
                open_cells[rank, picked] = False
                birth_cells[picked] = death_cells[lagging[picked]] = death_cells[lagging[picked] + 1] = True
        if not picks:
            return best
        births.load(birth_cells)
        deaths.load(death_cells)
        for rank, picked in picks.items():
            times = births.above(rank)
            times = times[np.isin(times >> shift, picked)]
            kept = births.up_to(rank, times) - deaths.up_to(rank, times - ttls[rank] - 1)
            best[rank] = max(best[rank], int(kept.max()))
