"""The id index: the one interface behind which the devices differ.

An index holds the ids of many tables, so a batch costs the same few kernel calls over 1 table or 500. Each
(table, id) owns one row of `records`, a dense int64 matrix that policies read and write as an ordinary tensor:

    ID         the id; no value is reserved
    LAST_SEEN  the largest timestamp
    META       count << 16 | flags | table number
    SCORE      the bits of a float64, only where `width` is 4

A row keeps its number until it is removed, and removed rows are handed out again before new ones. A free row has
META 0 and the largest LAST_SEEN, so a scan for old rows passes over it without a second test. Subclasses add a
map from (table, id) to row, and may replace the scans with fused kernels. Which row an id gets may differ between
devices, so nothing that users see depends on row order.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from lastseen_core.columns import Array
from lastseen_core.index.scores import advance, stored_scores
from lastseen_core.layout import COUNT_SHIFT, ID, LAST_SEEN, META, TABLE_MASK
from lastseen_core.limits import MAX_TABLES

Column = TypeVar("Column", Tensor, Array)
_SCAN_ROWS = 1 << 16


class Keys(NamedTuple):
    """The ids of an index call, in runs: `ids[offsets[i]:offsets[i + 1]]` belong to table number `tables[i]`.

    All three are contiguous int64 tensors on the index's device. Ids and tables may repeat, and runs may be empty.
    """

    tables: Tensor
    offsets: Tensor
    ids: Tensor

    @classmethod
    def of(cls, table: int, ids: Tensor) -> "Keys":
        return cls(ids.new_tensor([table]), ids.new_tensor([0, len(ids)]), ids)

    def table_per_id(self) -> Tensor:
        return self.tables.repeat_interleave(self.offsets.diff(), output_size=len(self.ids))


def counts_of(meta: Column) -> Column:
    """The count of sightings that is packed into each META word."""
    return (meta >> COUNT_SHIFT) & ((1 << (64 - COUNT_SHIFT)) - 1)


def places_of(flags: Tensor) -> Tensor:
    """The places of the flags that are set. On a CPU, NumPy finds them several times as fast."""
    return torch.from_numpy(np.flatnonzero(flags.numpy())) if flags.is_cpu else flags.nonzero().flatten()


def chunks(index: "Index") -> Iterator[tuple[int, Tensor]]:
    """An index's records in chunks, each with its first row, so that no temporary tensor is as long as the index."""
    records, size = index.records, max(_SCAN_ROWS, 4 * index.launch_size)
    return ((start, records[start : start + size]) for start in range(0, len(records), size))


class Borrower(Protocol):
    """Something that will read the ids of an index's live rows later, perhaps in another thread."""

    def give_back(self) -> None:
        """Copy them now, since a removal is about to let rows change their ids."""


class Index(ABC):
    """A map from (table, id) to a record of when and how often the id was seen.

    It serves one thread at a time. `seed` keys the hash, so that nobody can choose ids that collide.
    """

    name: str
    launch_size = 0
    """How many ids are worth gathering from a backlog before one call to `merge`."""

    def __init__(self, device: torch.device | str = "cpu", *, seed: int = 0, width: int = 3) -> None:
        self.device = torch.device(device)
        self.seed = seed
        self.width = width
        self.sizes = torch.zeros(MAX_TABLES, dtype=torch.int64, device=self.device)
        """The number of ids in each table."""
        self._rows = self._allocate(0)
        self.borrowers: weakref.WeakSet[Borrower] = weakref.WeakSet()
        self._top = 0  # rows from here on have never been used
        self._free = torch.empty(0, dtype=torch.int64, device=self.device)

    @property
    def records(self) -> Tensor:
        """Every row ever used, live or free. The view is good until the next `merge` or `load`."""
        return self._rows[: self._top]

    def __len__(self) -> int:
        return self._top - len(self._free)

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + self._free.nbytes + self._map_bytes()

    @abstractmethod
    def merge(self, keys: Keys, timestamps: Tensor | None, counts: Tensor | int) -> Tensor:
        """Find or insert each id, raise its last seen to its timestamp, add its count, and return its row.

        A new row starts with the least LAST_SEEN, a count and SCORE of 0, and only the LIVE flag. `timestamps` and
        `counts` are int64 with one value per id; `None` leaves last seen alone, and an int is the count of every id.
        """

    @abstractmethod
    def find(self, keys: Keys) -> Tensor:
        """The row of each id, or -1."""

    @abstractmethod
    def reserve(self, ids: int) -> None:
        """Make room for this many ids in all. `merge` grows by itself; this saves it the steps between."""

    @abstractmethod
    def _release(self, rows: Tensor) -> None:
        """Take these rows out of the map and out of `sizes`, and mark their records free."""

    @abstractmethod
    def _map_bytes(self) -> int: ...

    def remove(self, rows: Tensor) -> None:
        """Forget these distinct, live rows."""
        if not len(rows):
            return
        for borrower in list(self.borrowers):
            borrower.give_back()
        self.borrowers.clear()
        self._release(rows)
        self._free = torch.cat([self._free, rows])

    def load(self, chunks: Iterable[Tensor]) -> None:
        """Insert whole, live records whose ids are not here yet. The chunks may be on any device."""
        for chunk in chunks:
            records = chunk.to(self.device)
            offsets = torch.arange(len(records) + 1, device=self.device)
            rows = self.merge(Keys(records[:, META] & TABLE_MASK, offsets, records[:, ID].contiguous()), None, 0)
            self._rows.index_copy_(0, rows, records)

    def older(self, cutoffs: Tensor) -> Tensor:
        """The rows, in any order, whose last seen is below `cutoffs[table]`. `cutoffs` covers every table in use."""
        records = self.records
        return (records[:, LAST_SEEN] < cutoffs[records[:, META] & TABLE_MASK]).nonzero().flatten()

    def histogram(self, edges: Tensor, tables: int) -> Tensor:
        """Count each table's ids by last seen.

        `out[t, i]` counts the ids of table `t` whose last seen is above exactly `i` of the sorted `edges`.
        """
        meta, buckets = self.records[:, META], len(edges) + 1
        cells = (meta & TABLE_MASK) * buckets + torch.bucketize(self.records[:, LAST_SEEN].contiguous(), edges)
        return torch.bincount(cells[meta != 0], minlength=tables * buckets).view(tables, buckets)

    def merge_scored(
        self, keys: Keys, timestamps: Tensor, counts: Tensor | int, gains: Tensor, half_lives: Tensor
    ) -> Tensor:
        """As `merge`, and add each gain to its id's score. `half_lives` is by table."""
        rows = self.merge(keys, None, counts)
        kept = advance(self.records, rows, timestamps, half_lives.index_select(0, keys.table_per_id()))
        stored_scores(self.records).scatter_add_(0, rows, gains * kept)
        return rows

    def _allocate(self, rows: int) -> Tensor:
        return torch.empty((rows, self.width), dtype=torch.int64, device=self.device)

    def _extend(self, rows: int) -> None:
        """Make `_rows` at least this long."""
        if rows > len(self._rows):
            longer = self._allocate(rows)
            longer[: self._top] = self.records
            self._rows = longer
