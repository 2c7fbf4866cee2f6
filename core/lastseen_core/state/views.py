"""Questions about the tables. None of them changes anything."""

import functools
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from lastseen_core.columns import Array
from lastseen_core.layout import ANNOUNCED, ID, LAST_SEEN, META, TABLE_MASK
from lastseen_core.policy.causes import CAUSES, Cause
from lastseen_core.policy.policies import Policies
from lastseen_core.policy.ranking import lowest
from lastseen_core.policy.selection import Selection, scan
from lastseen_core.protocol.listing import RANK_COLUMNS, Listing, listing_of
from lastseen_core.settings import Settings
from lastseen_core.state.tables import Tables
from lastseen_core.units import INT64_MAX, INT64_MIN


class RecordSet:
    """Some of the tables' records, in no order, with any further columns."""

    def __init__(self, tables: Tables, rows: Sequence[Tensor], **columns: Sequence[Tensor]) -> None:
        """`rows` has those of each index: their numbers, or the records themselves."""
        self.rows, pairs = rows, zip(tables.indexes, rows, strict=True)
        records = _joined(
            [(some if some.dim() > 1 else index.records.index_select(0, some))[:, :3] for index, some in pairs]
        )
        self._names, self._tables = list(tables.numbers), records[:, META] & TABLE_MASK
        self._columns = {"last_seen": records[:, LAST_SEEN].contiguous(), "ids": records[:, ID].contiguous()}
        self._columns |= {name: _joined(pieces) for name, pieces in columns.items()}

    @functools.cached_property
    def totals(self) -> Tensor:
        return torch.bincount(self._tables, minlength=len(self._names))

    def listing(self, limit: Tensor | int | None = None, only: Sequence[str] | None = None) -> Listing:
        """By table, then by any priority, then oldest first and ties by id. `limit` keeps the first of each table."""
        sizes, columns = self.totals if limit is None else self.totals.clamp(max=limit), self._columns
        order = lowest(self._tables, sizes, [columns[key] for key in RANK_COLUMNS if key in columns], in_order=True)
        listing = {name: columns[name].index_select(0, order).numpy(force=True) for name in only or columns}
        offsets = np.append(0, sizes.numpy(force=True).cumsum())
        return cast(Listing, {**listing, "names": self._names, "offsets": offsets})


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return (
        torch.cat(filled) if len(filled := [piece for piece in pieces if len(piece)]) > 1 else (*filled, pieces[0])[0]
    )


def candidates(
    tables: Tables,
    policies: Policies,
    times: list[int],
    cutoffs: list[int],
    wanted: list[bool],
    rowless: Listing | None = None,
) -> RecordSet:
    """What a round would take from the wanted tables. Each has its own time, and is stale below its own cutoff."""
    mask = torch.tensor(wanted, dtype=torch.bool, device=tables.device)
    first = [rows for _, rows in tables.locate(rowless)] if rowless else [mask.new_empty(0, dtype=torch.int64)] * 2
    found = [
        Selection(index, policies, times, cutoffs, mask).rows(pins, own) if len(index) else (pins, pins.byte())
        for index, pins, own in zip(tables.indexes, tables.pinned(), first, strict=True)
    ]
    return RecordSet(tables, [rows for rows, _ in found], causes=[causes for _, causes in found])


def next_to_go(tables: Tables, counts: Mapping[str, int], now: int, only: Sequence[str] | None = None) -> Listing:
    """So many of each table's admitted ids, the lowest first, by its order alone. Pinned ids are left out."""
    times, cutoffs = [now] * len(tables.numbers), [INT64_MIN] * len(tables.numbers)
    quotas = tables.policies.min_keep.new_tensor([min(counts.get(name, 0), n) for name, n in tables.sizes().items()])
    found = [
        Selection(index, tables.policies, times, cutoffs, quotas > 0, quotas).ranked(pins)
        if len(index)
        else (pins, pins)
        for index, pins in zip(tables.indexes, tables.pinned(), strict=True)
    ]
    return RecordSet(tables, [rows for rows, _ in found], priority=[ranks for _, ranks in found]).listing(quotas, only)


def removals(tables: Tables, name: str, ids: Array) -> RecordSet:
    return _going(tables, [rows for _, rows in tables.locate(listing_of({name: ids}))], "removed")


def without_rows(tables: Tables, rowless: Listing) -> RecordSet:
    found = zip(tables.locate(rowless), tables.pinned(), strict=True)
    return _going(
        tables, [rows[~torch.isin(rows, pins)] if len(pins) else rows for (_, rows), pins in found], "capacity"
    )


def _going(tables: Tables, rows: list[Tensor], cause: Cause) -> RecordSet:
    return RecordSet(
        tables, rows, causes=[torch.full_like(some, CAUSES.index(cause), dtype=torch.uint8) for some in rows]
    )


def admissions(tables: Tables, going: Sequence[Tensor], *, again: bool = False) -> RecordSet:
    """The ids that have passed an admission rule, less those now `going` and, unless `again`, those listed before."""

    def unannounced(records: Tensor) -> Tensor:
        meta = records[:, META].contiguous()
        return ((meta & ANNOUNCED == 0) | again) & tables.policies.admitted(records)

    fresh = [scan(index, tables.policies.gated, unannounced) for index in tables.indexes]
    if any(map(len, fresh)):
        fresh = [rows[~torch.isin(rows, gone)] for rows, gone in zip(fresh, going, strict=True)]
    return RecordSet(tables, fresh)


def bucket_cutoffs(settings: Settings, now: int) -> list[int]:
    """An id is in a bucket above `i` when its last seen is below `cutoffs[i]`. These may lie outside int64."""
    return [now - boundary + settings.right for boundary in settings.boundaries]


def ages(tables: Tables, settings: Settings, now: int) -> Array:
    """The count of ids in each table and age bucket."""
    edges, missing = _edges(settings, now)
    counts = [index.histogram(edges.to(tables.device), len(tables.numbers)) for index in tables.indexes]
    return np.pad((counts[0] + counts[1]).cpu().numpy()[:, ::-1], ((0, 0), (0, missing)))


def newer(tables: Tables, now: int) -> list[int]:
    """The count of each table's ids that were last seen after `now`."""
    edge = torch.tensor([now], device=tables.device)
    plain, scored = (index.histogram(edge, len(tables.numbers))[:, 1] for index in tables.indexes)
    return (plain + scored).tolist()


def buckets(last_seen: Array, settings: Settings, now: int) -> Array:
    edges, _ = _edges(settings, now)
    return (len(edges) - torch.bucketize(torch.from_numpy(last_seen), edges)).byte().numpy()


def _edges(settings: Settings, now: int) -> tuple[Tensor, int]:
    """Age boundaries as times, so that no age is ever computed, and how many lie before all time."""
    edges = [min(cutoff - 1, INT64_MAX) for cutoff in reversed(bucket_cutoffs(settings, now)) if cutoff > INT64_MIN]
    return torch.tensor(edges, dtype=torch.int64, device="cpu"), len(settings.boundaries) - len(edges)
