"""Which rows a round takes, and why. Written once, on tensors, for all tables of an index together.

The TTL goes first, then `min_score`, then `capacity` and `evict_share` on what is left. `min_keep` then spares the
youngest of those chosen. Admitted and unadmitted ids are ranked apart, as groups `2 * table + 1` and `2 * table`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lastseen_core.index.base import ADMITTED, ID, LAST_SEEN, META, TABLE_MASK, Index, counts_of
from lastseen_core.listing import CAUSES
from lastseen_core.scores import scores_at
from lastseen_core.selection import lowest
from lastseen_core.settings import Policy
from lastseen_core.units import INT64_MAX, INT64_MIN

_TTL, _MIN_SCORE, _CAPACITY, _SHARE = map(CAUSES.index, ("ttl", "min_score", "capacity", "evict_share"))
_KEPT = 255
_SAMPLE = 1 << 16


class Policies:
    """The policy of each table, as tensors indexed by table number."""

    def __init__(self, policies: Sequence[Policy], device: torch.device) -> None:
        def column(field: str, absent: float, dtype: torch.dtype = torch.int64) -> Tensor:
            values = [absent if (value := getattr(policy, field)) is None else value for policy in policies]
            return torch.tensor(values, dtype=dtype, device=device)

        def flags(values: Any) -> Tensor:
            return torch.tensor(list(values), dtype=torch.bool, device=device)

        self.each = list(policies)
        self.capacity, self.min_keep = column("capacity", INT64_MAX), column("min_keep", 0)
        self.evict_share, self.min_score = (column(f, 0, torch.float64) for f in ("evict_share", "min_score"))
        self.show_weight, self.click_weight = (column(f, 0, torch.float64) for f in ("show_weight", "click_weight"))
        self.half_life, self.admit_score = (column(f, math.inf, torch.float64) for f in ("half_life", "admit_score"))
        self.gated = flags(policy.gated for policy in policies)
        self.by_count = flags(policy.order == "lfu" for policy in policies)
        self.by_score = flags(policy.order == "score" for policy in policies)
        by_score_alone = flags(policy.admit_score is not None and policy.admit_after is None for policy in policies)
        self.admit_after = torch.where(self.gated, column("admit_after", 0), 0).masked_fill_(by_score_alone, INT64_MAX)

    def admitted(self, meta: Tensor) -> Tensor:
        return (meta & ADMITTED != 0) | (counts_of(meta) >= self.admit_after[meta & TABLE_MASK])


def rows_of(index: Index, tables: Tensor) -> Tensor:
    """Every row of the tables flagged in `tables`."""
    meta = index.records[:, META] if bool((tables & (index.sizes[: len(tables)] > 0)).any()) else index.sizes[:0]
    return (tables[meta & TABLE_MASK] & (meta != 0)).nonzero().flatten()


def select(
    index: Index, policies: Policies, now: int, cutoffs: Sequence[int], wanted: Tensor, pinned: Tensor
) -> tuple[Tensor, Tensor]:
    """The rows that go from the `wanted` tables, and their causes. A row is stale below its table's cutoff."""
    sizes = index.sizes[: len(cutoffs)] * wanted
    everything = sizes.new_tensor([cutoff > INT64_MAX for cutoff in cutoffs]).bool()
    below = sizes.new_tensor([min(max(cutoff, INT64_MIN), INT64_MAX) for cutoff in cutoffs])
    rows = _suspects(index, policies, sizes, below, everything, len(pinned))
    records = index.records.index_select(0, rows)
    tables, last_seen, ids = records[:, META] & TABLE_MASK, records[:, LAST_SEEN], records[:, ID]
    groups = 2 * tables + policies.admitted(records[:, META])

    def tally(members: Tensor) -> Tensor:
        return torch.bincount(members, minlength=2 * len(sizes)).view(-1, 2)

    population = tally(groups)
    population[:, 1] = sizes - population[:, 0]
    causes = torch.full_like(rows, _KEPT, dtype=torch.uint8)
    free = ~torch.isin(rows, pinned)
    rank = [last_seen, ids]
    if bool(policies.by_count.any()):
        rank.insert(0, counts_of(records[:, META]) * policies.by_count[tables])
    if index.width > 3:
        scores = scores_at(records, now, policies.half_life[tables])
        causes.masked_fill_(free & (scores < policies.min_score[tables]), _MIN_SCORE)
        rank.insert(0, scores.view(torch.int64) * policies.by_score[tables])  # floats from 0 up sort as their bits do
    causes.masked_fill_(free & ((last_seen < below[tables]) | everything[tables]), _TTL)

    left = population - tally(groups[causes != _KEPT])
    excess = (left - policies.capacity[:, None]).clamp_(min=0)
    for cause, quotas in (_CAPACITY, excess), (_SHARE, _share(left, policies.evict_share[:, None]) - excess):
        if bool((quotas > 0).any()):
            open_groups = torch.where(free & (causes == _KEPT), groups, quotas.numel())
            causes[lowest(open_groups, torch.cat([quotas.flatten(), quotas.new_zeros(1)]), rank)] = cause

    going = causes != _KEPT
    if bool(policies.min_keep.any()):
        spared = tally(groups[going])[:, 1] - (population[:, 1] - policies.min_keep).clamp_(min=0)
        chosen = torch.where(going & (groups % 2 == 1), tables, len(sizes))
        going[lowest(chosen, torch.cat([spared, spared.new_zeros(1)]), [~last_seen, ~ids])] = False
    return rows[going], causes[going]


def _share(sizes: Tensor, share: Tensor) -> Tensor:
    return (sizes * share * (1 + 1e-12)).long()  # 0.29 of 100 is 29, though the floats' product is just below


def _suspects(index: Index, policies: Policies, sizes: Tensor, below: Tensor, everything: Tensor, pins: int) -> Tensor:
    """A set of rows that surely holds all that go. Under a TTL or LRU that is only the old end of a table."""
    needed = torch.maximum(sizes - policies.capacity, _share(sizes, policies.evict_share))
    ranked = needed > 0
    whole = everything | (policies.min_score > 0) | (ranked & (policies.by_count | policies.by_score))
    whole |= policies.gated & (ranked | (policies.min_keep > 0))
    needed = torch.where(ranked & ~whole, needed + pins, 0)
    if bool(needed.any()):
        below = torch.maximum(below, _estimate(index, sizes, needed))
    below = below.masked_fill(whole | (sizes == 0), INT64_MIN)
    rows = index.older(below) if bool((below > INT64_MIN).any()) else sizes[:0]
    if bool(needed.any()):
        tables = index.records[:, META][rows] & TABLE_MASK
        short = torch.bincount(tables, minlength=len(sizes)) < needed
        rows, whole = rows[~short[tables]], whole | short
    return torch.cat([rows, rows_of(index, whole & (sizes > 0))])


def _estimate(index: Index, sizes: Tensor, needed: Tensor) -> Tensor:
    """From a sample, a time in each table below which there are probably the `needed` rows."""
    sample = index.records[:: len(index.records) // _SAMPLE | 1]
    sample = sample[sample[:, META] != 0]
    tables = sample[:, META] & TABLE_MASK
    expected = torch.bincount(tables, minlength=len(sizes)) * needed.double() / sizes.clamp(min=1)
    quotas = (expected + 5 * expected.sqrt() + 8).long() * (needed > 0)
    oldest = lowest(tables, quotas, [sample[:, LAST_SEEN], sample[:, ID]])
    latest = torch.full_like(sizes, INT64_MIN).scatter_reduce_(0, tables[oldest], sample[oldest, LAST_SEEN], "amax")
    return latest + ((latest < INT64_MAX) & (needed > 0))
