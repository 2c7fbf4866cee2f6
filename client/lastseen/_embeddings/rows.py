"""One table's rows: which id has each, and which row a new id takes.

Each row has a stamp, and new ids, in ascending order, take the rows with the lowest stamps, ties by row. So replicas
that are shown the same ids agree, and so does a run resumed from a checkpoint. From low to high, a stamp says:

    FREE       no id has the row
    below 0    a round ranked it among the next to go, and it has not been looked up since
    0 or more  the number of the training lookup that last used it

Only a table that reclaims late takes rows that are in use, and never one whose gradient may be pending.

Row 0 is the fallback, shared by ids that are due a row while none can be had. An admission is announced only once, so
an admitted id that finds no row *waits*, and gets one when training next sees it.
"""

import secrets
from collections.abc import Callable

import numpy as np

from lastseen._embeddings import row_kernels as kernels
from lastseen._embeddings.row_kernels import FREE, STAMP
from lastseen_core.columns import Array, distinct
from lastseen_core.errors import TooLarge
from lastseen_core.index.cpu import pages
from lastseen_core.index.cpu_kernels import ENTRIES
from lastseen_core.index.intrinsics import LANES
from lastseen_core.layout import ID, META

NO_ROW = -1
FALLBACK = 0
NO_IDS: Array = np.empty(0, np.int64)

Reset = Callable[[Array], object]
"""Makes these rows new again."""

_LOAD = 0.7
_MOST_ROWS = 2**31 - 2
_MOST_ROWLESS = 1 << 22


class RowTable:
    """`capacity` ids can have a row, numbered from 1. It serves one thread at a time."""

    def __init__(self, capacity: int) -> None:
        if capacity > _MOST_ROWS:
            raise TooLarge(f"a table of {capacity:,} rows is past the limit of {_MOST_ROWS:,}; shard it")
        self.capacity = capacity
        self.gated = False
        """Whether an id needs an admission before it gets a row."""
        self.late = False
        """Whether an id keeps its row until another needs it."""
        self.notes_rowless = False
        """Whether to remember the ids that lost their row or found none, for the next round."""
        self.pins = NO_IDS
        self.clear()

    def clear(self) -> None:
        lanes = (int(self.capacity / (ENTRIES * _LOAD)) + 1) * LANES
        memory = pages(lanes // 2 + 3 * (self.capacity + 1), np.int64)  # together, they fill their huge pages
        buckets, self.records = memory[: lanes // 2].view(np.uint32), memory[lanes // 2 :].reshape(-1, 3)
        self.records[1:, STAMP] = FREE
        self._map = secrets.randbits(62), buckets, (1 << (self.capacity + 1).bit_length()) - 1, self.records
        self.free = self.capacity
        self.waiting = NO_IDS
        """Ascending."""
        self.lookups = 0
        self.settled = 0
        """No gradient is pending from the lookups up to this number."""
        self.arrivals = 0
        """How many ids have asked for a row since the last round."""
        self._rowless: list[Array] = []
        self._rowless_count = 0
        self._queue: Array = np.empty(0, np.uint32)
        self._bound: int = FREE
        self.restored = False
        """Whether it has got ids from a checkpoint, which a tracker may not know of."""

    def find(self, ids: Array, stamp: int = 0) -> tuple[Array, Array]:
        """Each id's row or NO_ROW, and the places of those with none."""
        return kernels.find(*self._map, ids, stamp)

    def read(self, ids: Array) -> Array:
        """Each id's row outside training. One that waits in a full table has been training the fallback row."""
        rows, missed = self.find(ids)
        if len(self.waiting) and not self.free:
            rows[missed[np.isin(ids[missed], self.waiting)]] = FALLBACK
        return rows

    def due(self, ids: Array) -> Array | slice:
        """The places of those of these ids without a row that should have one."""
        return np.flatnonzero(np.isin(ids, self.waiting)) if self.gated else slice(None)

    def give(self, ids: Array, reset: Reset, *, wait: bool = False) -> Array:
        """Give rows to ascending, distinct ids that have none, as far as there are any. Returns those rows.

        If `reset` raises, no row changes hands, so no new id can inherit trained weights.
        """
        rows, used, queue = kernels.pick(*self._map, self._queue, self._bound, len(ids))
        if len(rows) < len(ids) and (self.late or len(rows) < self.free):
            self._fill_queue(len(ids))
            rows, used, queue = kernels.pick(*self._map, self._queue, self._bound, len(ids))
        if len(used):
            reset(used)
        displaced = kernels.assign(*self._map, ids, rows, self.lookups * self.late)
        self._queue, self.free = queue, self.free - len(rows) + len(used)
        self.arrivals += len(ids) * self.late
        if len(self.waiting) or wait:
            self.waiting = np.union1d(
                np.setdiff1d(self.waiting, ids[: len(rows)]), ids[len(rows) :] if wait else NO_IDS
            )
        if self.late and self._bound >= self.lookups:  # between steps, a new stamp is not above the settled ones
            self._drop_queue()
        self.note_rowless(displaced)
        if len(rows) < len(ids) and not self.gated:
            self.note_rowless(ids[len(rows) :])
        return np.asarray(rows)

    def release(self, ids: Array, reset: Reset) -> Array:
        """Forget these ids, and return the rows that this frees, ascending. If `reset` raises, none is freed."""
        rows = self.find(ids)[0]
        if len(rows := distinct(rows[rows > FALLBACK])):
            reset(rows)
            kernels.free(*self._map, rows)
            self.free += len(rows)
            self._drop_queue()
        if len(self.waiting):
            self.waiting = np.setdiff1d(self.waiting, ids)
        return rows

    def held(self) -> tuple[Array, Array]:
        """The ids that have a row, and their rows, ascending."""
        rows = np.flatnonzero(self.records[:, META])
        return self.records[rows, ID], rows

    def restore(self, ids: Array, rows: Array, stamps: Array) -> None:
        """Fill a cleared table."""
        kernels.assign(*self._map, ids, rows, 0)
        self.records[rows, STAMP], self.free = stamps, self.capacity - len(rows)
        self.restored = len(rows) > 0

    def mirror(self, other: "RowTable") -> Array:
        """Become equal to a table of the same capacity. Returns the rows that lost their id."""
        own, theirs = self.records, other.records
        changed = np.flatnonzero((own[:, ID] != theirs[:, ID]) | (own[:, META] != theirs[:, META]))
        lost, taken = changed[own[changed, META] != 0], changed[theirs[changed, META] != 0]
        kernels.free(*self._map, lost)
        kernels.assign(*self._map, theirs[taken, ID], taken, 0)
        own[:, STAMP], self.free, self.waiting = theirs[:, STAMP], other.free, other.waiting
        self.lookups = self.settled = other.lookups
        self._drop_queue()
        return np.asarray(lost)

    def pin(self, ids: Array) -> None:
        if not np.array_equal(ids, self.pins):
            self.pins = ids.copy()
            self._drop_queue()

    def rank(self, ids: Array, settled: int) -> None:
        """Let these ids give up their rows first, in this order, unless a lookup after number `settled` used them."""
        if len(self.pins):  # some may be newer than the ranking
            ids = ids[~np.isin(ids, self.pins)]
        rows, missed = self.find(ids)
        self._queue, self._bound = kernels.rank(self.records, rows, settled), -1
        if len(missed) > self._rowless_count:  # then not all of them lost their rows here
            self.note_rowless(ids[missed])

    def note_rowless(self, ids: Array) -> None:
        if self.notes_rowless and len(ids):
            self._rowless.append(ids)
            self._rowless_count += len(ids)
            if self._rowless_count > 2 * _MOST_ROWLESS or len(self._rowless) > 4096:
                self.rowless()

    def rowless(self) -> Array:
        """The ids, ascending, that lost their row or found none since `forget_rowless`, and still have none."""
        ids = distinct(np.concatenate([NO_IDS, *self._rowless]))
        ids = ids[self.find(ids)[1]][:_MOST_ROWLESS]
        self._rowless = [np.setdiff1d(ids, self.waiting) if len(self.waiting) else ids]
        self._rowless_count = len(ids)
        return self._rowless[0]

    def forget_rowless(self) -> None:
        self._rowless, self._rowless_count = [], 0

    def _drop_queue(self) -> None:
        self._queue, self._bound = self._queue[:0], FREE

    def _fill_queue(self, wanted: int) -> None:
        """The queue only saves a search. It lists the rows with the lowest stamps, and none has one above `_bound`."""
        stamps = self.records[:, STAMP]
        takeable = stamps <= (self.settled if self.late and self.free < wanted else FREE)
        pinned = self.find(self.pins)[0]
        takeable[pinned[pinned > FALLBACK]] = takeable[FALLBACK] = False
        rows, self._bound = np.flatnonzero(takeable), FREE
        if self.free < len(rows):
            own, size = stamps[rows], min(max(2 * wanted, self.capacity // 8), len(rows))
            self._bound = int(np.partition(own, size - 1)[size - 1])
            rows = rows[(lowest := np.flatnonzero(own <= self._bound))[own[lowest].argsort(kind="stable")]]
        self._queue = rows.astype(np.uint32)
