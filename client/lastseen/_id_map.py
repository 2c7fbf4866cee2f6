"""Raw ids to embedding rows, for many tables in a fixed number of kernel calls.

The core's index finds an id's record, and the record's LAST_SEEN holds the embedding row. The index's own row numbers
differ between devices and ranks, so nothing here depends on them: new ids, in ascending order, take the lowest free
rows. Replicas that are shown the same ids therefore agree, and so does a run resumed from a checkpoint.

Row 0 of each table is the fallback, shared by ids that are due a row while none is free. An admission is announced
only once, so an admitted id that finds its table full *waits*: it stays in the index with row 0, and takes a free row
when training next sees it. Without an admission rule every id is due a row, and none needs to be remembered.
"""

import functools
import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lastseen_core.errors import Conflict, Damaged, InvalidInput, TooLarge
from lastseen_core.index import choose
from lastseen_core.index.base import ID, LAST_SEEN, LIVE, META, Keys
from lastseen_core.limits import MAX_TABLES

NO_ROW = -1
FALLBACK = 0

# A table's saved form has one line per row, so that its shape is fixed and it shards as the weights do.
SAVED_WIDTH = 3
_FLAGS, _OWNER, _WAITER = range(SAVED_WIDTH)
_USED, _WAITING, _GATED, _GATE_LOST = 1, 2, 4, 8
_FORMAT, _FORMAT_SHIFT = 1, 8

_CPU = torch.device("cpu")
log = logging.getLogger("lastseen")

F = TypeVar("F", bound=Callable[..., Any])


def _exclusive(method: F) -> F:
    """The index serves one thread at a time, and a serving replica may apply rounds beside its lookups."""

    @functools.wraps(method)
    def locked(self: "IdMap", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(F, locked)


class IdMap:
    """`capacities[t]` ids of table number `t` can have a row, numbered from 1. It moves to the device of its input."""

    def __init__(self, capacities: Sequence[int], *, replicated: bool = True, group: Any = None) -> None:
        if len(capacities) > MAX_TABLES:
            raise TooLarge(f"there are {len(capacities):,} tables; the limit is {MAX_TABLES:,}")
        self.capacities = list(capacities)
        self.names = [""] * len(capacities)
        self.overflows = [0] * len(capacities)
        """How many training lookups on this rank found each table full."""
        self._replicated, self._group = replicated, group
        self._configured: dict[int, bool] = {}
        self._gate_lost: set[int] = set()
        self._lock = threading.RLock()
        self._clear(_CPU)

    @_exclusive
    def rows(self, keys: Keys, *, allocate: bool) -> Tensor:
        """Each id's row, FALLBACK or NO_ROW. With `allocate`, every replica must make the call."""
        if keys.ids.device != self._used.device:
            self._restore(self._save_all(), keys.ids.device)
        rows = self._find(keys)
        gather = allocate and self._replicated and dist.is_initialized() and dist.get_world_size(self._group) > 1
        if not gather and (not len(rows) or int(rows.min()) > FALLBACK):
            return rows
        places = (rows <= FALLBACK).nonzero().flatten()
        tables = keys.tables[torch.searchsorted(keys.offsets, places, right=True) - 1]
        due = ((rows[places] == FALLBACK) | ~self._gated[tables]).nonzero().flatten()
        places, tables = places[due], tables[due]
        if not allocate:
            rows[places] = torch.where(self._left[tables] > 0, NO_ROW, FALLBACK)
            return rows
        ids = keys.ids[places]
        new = torch.stack([tables, ids])[:, self._left[tables] > 0]
        self._allocate(*(self._gather(new) if gather else new), wait=False)
        rows[places] = given = self._find(_singly(tables, ids)).clamp_(min=FALLBACK)
        self._count_overflows(tables[given == FALLBACK])
        return rows

    def gate(self, table: int, gated: bool) -> None:
        """Say whether the ids of a table need an admission before they get a row."""
        self._configured[table] = gated
        self._gated[table] = gated and table not in self._gate_lost

    @_exclusive
    def admit(self, table: int, ids: Tensor) -> None:
        ids = ids.to(self._used.device).contiguous()
        ids = ids[self._find(Keys.of(table, ids)) <= FALLBACK]
        self._allocate(torch.full_like(ids, table), ids, wait=True)

    @_exclusive
    @torch.inference_mode(False)
    def release(self, table: int, ids: Tensor) -> Tensor:
        """Forget these ids, and return the rows that this frees, ascending, on the CPU."""
        slots = self._index.find(Keys.of(table, ids.to(self._used.device).contiguous()))
        slots = slots[slots >= 0].unique()
        rows = self._index.records[slots, LAST_SEEN]
        rows = rows[rows > FALLBACK].sort().values
        self._index.remove(slots)
        self._used[self._spans[table]][rows] = False
        self._left[table] += len(rows)
        self._unlisted.add(table)
        return rows.cpu()

    @_exclusive
    def held(self, table: int) -> tuple[Tensor, Tensor]:
        """The ids that have a row, and their rows."""
        rows = self._used[self._spans[table]].nonzero().flatten()
        return self._owners[self._spans[table]][rows], rows

    @_exclusive
    def waiting(self, table: int) -> Tensor:
        """The admitted ids that have no row yet, ascending."""
        if int(self._index.sizes[table]) == self.capacities[table] - self.free(table):
            return self._owners[:0]
        records = self._index.records
        return records[(records[:, LAST_SEEN] == FALLBACK) & (records[:, META] == LIVE | table), ID].sort().values

    def free(self, table: int) -> int:
        return int(self._left[table])

    @_exclusive
    def save(self, table: int) -> Tensor:
        used, waiting = self._used[self._spans[table]], self.waiting(table)
        lost = table in self._gate_lost
        if len(waiting) > len(used):
            lost, waiting = True, waiting[: len(used)]
            log.warning(
                "table %r has more admitted ids waiting than it has rows, and a checkpoint cannot list them all; "
                "a run resumed from it gives free rows to any id. Give the table more rows, or a lower capacity",
                self.names[table],
            )
        saved = waiting.new_zeros((len(used), SAVED_WIDTH))
        saved[:, _FLAGS] = used * _USED + self._gated[table] * _GATED + (lost * _GATE_LOST | _FORMAT << _FORMAT_SHIFT)
        saved[:, _OWNER] = self._owners[self._spans[table]] * used
        saved[: len(waiting), _FLAGS] += _WAITING
        saved[: len(waiting), _WAITER] = waiting
        return saved

    @_exclusive
    @torch.inference_mode(False)
    def load(self, table: int, saved: Tensor) -> None:
        """Replace a table with what `save` gave, which may come from a smaller one."""
        saved = _checked(saved, self.capacities[table]).to(self._used.device)
        self.release(table, torch.cat([self.held(table)[0], self.waiting(table)]))
        flags = saved[:, _FLAGS]
        rows = (flags & _USED).nonzero().flatten()
        waiting = saved[flags & _WAITING != 0, _WAITER]
        self._enter(torch.full_like(rows, table), saved[rows, _OWNER], rows)
        self._index.merge(Keys.of(table, waiting), torch.full_like(waiting, FALLBACK), 0)
        self._gate_lost.discard(table)
        if (flags & _GATE_LOST).any():
            self._gate_lost.add(table)
        self._gated[table] = self._configured.get(table, bool(flags[0] & _GATED)) and table not in self._gate_lost

    def __getstate__(self) -> tuple[dict[str, Any], list[Tensor]]:
        kept = ("capacities", "names", "overflows", "_replicated", "_group", "_configured", "_gate_lost")
        return {name: getattr(self, name) for name in kept}, self._save_all()

    def __setstate__(self, state: tuple[dict[str, Any], list[Tensor]]) -> None:
        vars(self).update(state[0], _lock=threading.RLock())
        self._restore(state[1], _CPU)

    def _save_all(self) -> list[Tensor]:
        return [self.save(table) for table in range(len(self.capacities))]

    def _restore(self, tables: list[Tensor], device: torch.device) -> None:
        self._clear(device)
        for table, saved in enumerate(tables):
            self.load(table, saved)

    @torch.inference_mode(False)
    def _clear(self, device: torch.device) -> None:
        with _CPU:  # whatever device the model is being built under
            self._index = choose(device).index(seed=secrets.randbits(62))
        self._left = torch.tensor(self.capacities, dtype=torch.int64, device=device)
        self._gated = torch.zeros_like(self._left, dtype=torch.bool)
        self._ends = (self._left + 1).cumsum(0)
        self._starts = self._ends - self._left - 1
        self._spans = [slice(*span) for span in zip(self._starts.tolist(), self._ends.tolist(), strict=True)]
        # One line per row, table after table. A table's free rows, ascending, fill the end of its span of `_free`.
        self._used = self._gated.new_zeros(int(self._ends[-1]))
        self._owners = self._left.new_empty(len(self._used))
        self._free = self._left.new_empty(len(self._used))
        self._unlisted = set(range(len(self.capacities)))  # tables whose part of `_free` is out of date

    def _find(self, keys: Keys) -> Tensor:
        slots = self._index.find(keys)
        if not len(self._index):
            return slots
        missing = slots >> 63  # all ones, which is NO_ROW, where the id was not found
        return self._index.records[:, LAST_SEEN].index_select(0, slots.clamp_(min=0)).bitwise_or_(missing)

    @torch.inference_mode(False)
    def _allocate(self, tables: Tensor, ids: Tensor, *, wait: bool) -> None:
        """Give rows, while they last, to ids that have none. The ids may repeat."""
        if not len(ids):
            return
        while self._unlisted:
            span = self._spans[self._unlisted.pop()]
            free = (~self._used[span]).nonzero().flatten()[1:]
            self._free[span.stop - len(free) : span.stop] = free
        distinct, codes = ids.unique(return_inverse=True)
        pairs = (tables * len(distinct) + codes).unique()
        tables, ids = pairs // len(distinct), distinct[pairs % len(distinct)]
        counts = torch.bincount(tables, minlength=len(self._left))
        places = (
            torch.arange(len(ids), device=ids.device) + (self._ends - self._left - counts.cumsum(0) + counts)[tables]
        )
        fits = places < self._ends[tables]
        if not fits.all():
            if wait:
                self._index.merge(_singly(tables, ids), torch.full_like(ids, FALLBACK), 0)
            tables, ids, places = tables[fits], ids[fits], places[fits]
        self._enter(tables, ids, self._free[places])

    def _enter(self, tables: Tensor, ids: Tensor, rows: Tensor) -> None:
        self._index.merge(_singly(tables, ids), rows, 0)  # an amax, so a row replaces a waiting id's FALLBACK
        lines = self._starts[tables] + rows
        self._owners[lines] = ids
        self._used[lines] = True
        self._left -= torch.bincount(tables, minlength=len(self._left))

    def _gather(self, new: Tensor) -> Tensor:
        """Every replica's columns of (table, id)."""
        counts, sizes = self._all_gather(new.new_tensor([new.shape[1], len(self._index)])).T.tolist()
        if len(set(sizes)) > 1:
            raise Conflict(
                f"the ranks' maps of {', '.join(map(repr, self.names)):.200} differ, holding {sizes} ids; every rank "
                "must load the same checkpoint, and call the same embeddings in the same order"
            )
        if not max(counts):
            return new
        parts = self._all_gather(torch.nn.functional.pad(new, (0, max(counts) - new.shape[1])))
        return torch.cat([part[:, :count] for part, count in zip(parts, counts, strict=True)], dim=1)

    def _all_gather(self, mine: Tensor) -> Tensor:
        parts = mine.new_empty((dist.get_world_size(self._group), *mine.shape))
        dist.all_gather(list(parts), mine.contiguous(), self._group)
        return parts

    def _count_overflows(self, tables: Tensor) -> None:
        if not len(tables):
            return
        for table, count in enumerate(torch.bincount(tables).tolist()):
            before = self.overflows[table]
            self.overflows[table] += count
            if count and (not before or len(str(before + count)) > len(str(before))):
                log.warning(
                    "table %r is full at %d ids, and %d lookups so far have shared its fallback row; "
                    "give it more rows, or evict sooner",
                    self.names[table],
                    self.capacities[table],
                    before + count,
                )


def saved_ids(saved: Tensor) -> Tensor:
    """Every id that a saved table names."""
    flags = saved[:, _FLAGS]
    return torch.cat([saved[flags & _USED != 0, _OWNER], saved[flags & _WAITING != 0, _WAITER]])


def _singly(tables: Tensor, ids: Tensor) -> Keys:
    return Keys(tables, torch.arange(len(ids) + 1, device=ids.device), ids)


def _checked(saved: object, capacity: int) -> Tensor:
    if not isinstance(saved, Tensor) or saved.dtype != torch.int64 or saved.shape[1:] != (SAVED_WIDTH,):
        raise Damaged(f"a saved id map must be an int64 tensor of {SAVED_WIDTH} columns; was the checkpoint cast?")
    if (formats := (saved[:, _FLAGS] >> _FORMAT_SHIFT).unique().tolist()) != [_FORMAT]:
        raise Damaged(f"the saved id map has format {formats!s:.60}; this version of lastseen reads format {_FORMAT}")
    if len(saved) - 1 > capacity:
        raise InvalidInput(f"the checkpoint has a capacity of {len(saved) - 1:,}, above this table's {capacity:,}")
    ids = saved_ids(saved)
    if saved[FALLBACK, _FLAGS] & _USED or len(ids.unique()) < len(ids):
        raise Damaged("the saved id map lists an id twice, or gives the fallback row away")
    return saved
