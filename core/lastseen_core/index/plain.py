"""The index in plain torch: short, runs on any device, and is the reference for the others.

The map is two sorted arrays. The first holds each distinct id once, whatever its table, and so gives it a small
code; the second holds `code * MAX_TABLES + table` beside the row. Both are searched with `searchsorted`, and an
insertion or removal rebuilds them.
"""

import torch
from torch import Tensor

from lastseen_core.index.amax import amax
from lastseen_core.index.base import Index, Keys
from lastseen_core.layout import COUNT_SHIFT, ID, LAST_SEEN, LIVE, META, TABLE_MASK
from lastseen_core.limits import MAX_TABLES
from lastseen_core.units import INT64_MAX, INT64_MIN


class PlainIndex(Index):
    """The reference index: sorted arrays and binary search, in plain torch on any device."""

    name = "torch"
    launch_size = 1 << 22

    def __init__(self, device: torch.device | str = "cpu", *, seed: int = 0, width: int = 3) -> None:
        super().__init__(device, seed=seed, width=width)
        self._remap(self._free)

    def merge(self, keys: Keys, timestamps: Tensor | None, counts: Tensor | int) -> Tensor:
        ids, codes = torch.unique(keys.ids, return_inverse=True)
        pairs, inverse = torch.unique(codes * MAX_TABLES + keys.table_per_id(), return_inverse=True)
        ids, tables = ids[pairs // MAX_TABLES], pairs & TABLE_MASK
        rows = self._search(tables, ids)
        new = (rows < 0).nonzero().flatten()
        if len(new):
            rows[new] = self._insert(tables[new], ids[new])
        if timestamps is not None:
            newest = amax(inverse, timestamps, len(rows))
            self._rows[rows, LAST_SEEN] = torch.maximum(self._rows[rows, LAST_SEEN], newest)
        each = torch.as_tensor(counts, device=self.device).expand(len(inverse))
        self._rows[rows, META] += torch.zeros_like(rows).index_add_(0, inverse, each) << COUNT_SHIFT
        return rows[inverse]

    def find(self, keys: Keys) -> Tensor:
        return self._search(keys.table_per_id(), keys.ids)

    def reserve(self, ids: int) -> None:
        self._extend(ids)

    def _search(self, tables: Tensor, ids: Tensor) -> Tensor:
        if not len(self._ids):
            return torch.full_like(ids, -1)
        codes = torch.searchsorted(self._ids, ids).clamp_(max=len(self._ids) - 1)
        pairs = codes * MAX_TABLES + tables
        places = torch.searchsorted(self._pairs, pairs).clamp_(max=len(self._pairs) - 1)
        return torch.where((self._ids[codes] == ids) & (self._pairs[places] == pairs), self._pair_rows[places], -1)

    def _insert(self, tables: Tensor, ids: Tensor) -> Tensor:
        reused = self._free[: len(ids)]
        top = self._top + len(ids) - len(reused)
        if top > len(self._rows):
            self._extend(top + top // 4)
        rows = torch.cat([reused, torch.arange(self._top, top, device=self.device)])
        self._free, self._top = self._free[len(reused) :], top
        fresh = ids.new_zeros((len(ids), self.width))
        fresh[:, ID], fresh[:, LAST_SEEN], fresh[:, META] = ids, INT64_MIN, tables | LIVE
        self._rows[rows] = fresh
        self.sizes += torch.bincount(tables, minlength=MAX_TABLES)
        self._remap(torch.cat([self._pair_rows, rows]))
        return rows

    def _release(self, rows: Tensor) -> None:
        self._remap(self._pair_rows[~torch.isin(self._pair_rows, rows)])
        self.sizes -= torch.bincount(self._rows[rows, META] & TABLE_MASK, minlength=MAX_TABLES)
        self._rows[rows, LAST_SEEN], self._rows[rows, META] = INT64_MAX, 0

    def _remap(self, rows: Tensor) -> None:
        self._ids: Tensor
        self._ids, codes = torch.unique(self._rows[rows, ID], return_inverse=True)
        self._pairs, order = torch.sort(codes * MAX_TABLES + (self._rows[rows, META] & TABLE_MASK))
        self._pair_rows = rows[order]

    def _map_bytes(self) -> int:
        return self._ids.nbytes + self._pairs.nbytes + self._pair_rows.nbytes
