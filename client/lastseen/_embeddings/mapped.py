"""One table of an id map, as a module and a tracker see it."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastseen._embeddings.id_map import IdMap
from lastseen._embeddings.passes import check_untraced, is_repeated
from lastseen._embeddings.rows import FALLBACK, NO_IDS, NO_ROW, RowTable
from lastseen._embeddings.transfers import host
from lastseen_core.columns import Array
from lastseen_core.errors import InvalidInput

PADDING = NO_ROW - 1
"""In place of a row, for the padding id."""


def checked_ids(name: str, ids: object) -> Tensor:
    return _integers(name, ids).long().contiguous()


def host_ids(name: str, ids: object) -> Array:
    given = _integers(name, ids)
    return host(given) if given.numel() else NO_IDS


def _integers(name: str, ids: object) -> Tensor:
    if not isinstance(ids, Tensor):
        raise InvalidInput(f"{name} must be a tensor, not {type(ids).__name__}; wrap it in torch.as_tensor")
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise InvalidInput(f"{name} has dtype {ids.dtype}; ids must be integers")
    return ids


def checked_size(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InvalidInput(f"{name} is {value!r}; it must be an integer of at least {least}")
    return int(value.__index__())


class MappedTable:
    """Table number `number` of `map`. A shard holds the ids that leave `shard[0]` when divided by `shard[1]`."""

    padding: int | None = None
    """An id that gets no row, and that no watcher sees."""
    origin: "tuple[weakref.ref[MappedTable], Tensor] | None" = None
    """In a deep copy that has been neither trained nor loaded: its original, and a sample of its first weights."""

    def __init__(self, id_map: IdMap, number: int = 0, *, first_row: int = 0, shard: tuple[int, int] = (0, 1)) -> None:
        self.map, self.number, self.first_row, self.shard = id_map, number, first_row, shard
        self.resets: list[Callable[[Tensor], None]] = []
        """Each is told the rows that were freed. They are kept here, so that attaching twice misses no optimizer."""
        self.unreset: Tensor | None = None
        """The rows that were freed with nobody to tell."""
        id_map.resets[number] = self._reset

    @property
    def name(self) -> str:
        return self.map.names[self.number]

    @name.setter
    def name(self, name: str) -> None:
        self.map.names[self.number] = name

    @property
    def table(self) -> RowTable:
        return self.map.tables[self.number]

    def rows(self, ids: Tensor, *, allocate: bool, offsets: Tensor | None = None) -> Array:
        """Rows counted from this shard's first, in the shape of `ids`."""
        check_untraced(ids)
        flat = host_ids("input", ids)
        if self.padding is None:
            return self._find(flat, ids, offsets, None, allocate).reshape(ids.shape)
        real, rows = flat != self.padding, np.full(len(flat), PADDING)
        rows[real] = self._find(flat[real], ids, offsets, real, allocate)
        return rows.reshape(ids.shape)

    def _find(self, ids: Array, given: Tensor, offsets: Tensor | None, real: Array | None, allocate: bool) -> Array:
        if allocate and not is_repeated():
            self.origin = None
            self.watch(ids, given, offsets, real)
            return self.map.rows([self.number], [ids], allocate=True, device=given.device)[0]
        rows = self.map.rows([self.number], [ids], allocate=False)[0]
        if allocate:  # the first pass gave these the fallback row
            missed = np.flatnonzero(rows == NO_ROW)
            rows[missed[self.table.due(ids[missed])]] = FALLBACK
        return rows

    def watch(self, ids: Array, given: Tensor, offsets: Tensor | None = None, real: Array | None = None) -> None:
        if watcher := self.map.watchers[self.number]:
            watcher(ids, given, offsets, real)

    def follow(self, source: "MappedTable") -> Tensor:
        """Give each id the row that it has in `source`, and return the rows that lost their id."""
        with self.map._lock:
            self.origin = None
            return torch.from_numpy(self.table.mirror(source.table))

    def owns(self, ids: Any) -> Any:
        rank, ranks = self.shard
        return (ids % ranks + (ids < 0) * (2**64 % ranks)) % ranks == rank  # TorchRec reads ids as unsigned

    def apply(self, evicted: Tensor | None, admitted: Tensor | None) -> None:
        if evicted is not None and len(evicted):
            self.map.release(self.number, evicted)
        if admitted is not None and self.padding is not None:
            admitted = admitted[admitted != self.padding]
        if admitted is not None and len(admitted):
            self.map.admit(self.number, admitted[self.owns(admitted)])

    def rank(self, ids: Array, settled: int) -> None:
        self.table.rank(np.array(ids[self.owns(ids)] if self.shard[1] > 1 else ids), settled)

    def _reset(self, lines: Array) -> None:
        rows = torch.from_numpy(lines + self.first_row if self.first_row else lines)
        for reset in self.resets:
            reset(rows)
        if not self.resets:
            self.unreset = rows if self.unreset is None else torch.cat([self.unreset, rows]).unique()

    def ids(self) -> Tensor:
        """The ids that have a row or wait for one, on the CPU."""
        return torch.cat([self.map.held(self.number)[0], self.map.waiting(self.number)])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"resets": [], "origin": None}  # a copy of a module is attached to nothing

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.map.resets[self.number] = self._reset
