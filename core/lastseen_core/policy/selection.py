"""Which rows a round takes, and why. Written once, on tensors, for all tables of an index together.

The TTL goes first, then `min_score`, then `capacity` and `evict_share` on what is left. `min_keep` then spares the
youngest of those chosen. Admitted and unadmitted ids are ranked apart, as groups `2 * table + 1` and `2 * table`.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lastseen_core.index.base import Index, chunks, places_of
from lastseen_core.index.scores import scores_at
from lastseen_core.layout import ID, LAST_SEEN, META, SCORE, TABLE_MASK
from lastseen_core.policy.causes import CAUSES
from lastseen_core.policy.orders import priorities
from lastseen_core.policy.policies import Policies
from lastseen_core.policy.ranking import lowest, under
from lastseen_core.units import INT64_MAX, INT64_MIN

_TTL, _MIN_SCORE, _CAPACITY, _SHARE = map(CAUSES.index, ("ttl", "min_score", "capacity", "evict_share"))
_KEPT = 255
_SAMPLE = 1 << 15


def scan(index: Index, tables: Tensor, test: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The rows of the tables flagged in `tables` whose records pass the test."""
    found = [index.sizes[:0]]
    if len(index) and bool((tables & (index.sizes[: len(tables)] > 0)).any()):
        for start, records in chunks(index):
            flagged = _in_tables(records, tables)
            found.append(places_of(flagged & test(records) if test else flagged) + start)
    return torch.cat(found)


def _in_tables(records: Tensor, tables: Tensor) -> Tensor:
    meta = records[:, META]
    return meta != 0 if bool(tables.all()) else _at(tables, meta & TABLE_MASK) & (meta != 0)


class _Evaluated:
    """Some records, with what the policy says of each on its own. Each column is worked out when it is first needed."""

    def __init__(self, records: Tensor, policies: Policies, times: Tensor) -> None:
        self.records, self._policies, self._times = records, policies, times
        self.ids, self.last_seen = records[:, ID], records[:, LAST_SEEN]

    @functools.cached_property
    def tables(self) -> Tensor:
        return self.records[:, META] & TABLE_MASK

    @functools.cached_property
    def admitted(self) -> Tensor | None:
        """`None` if no table has an admission rule."""
        return self._policies.admitted(self.records) if self._policies.any_gated else None

    @functools.cached_property
    def groups(self) -> Tensor:
        return (self.tables << 1).add_(1 if self.admitted is None else self.admitted)

    @functools.cached_property
    def priority(self) -> Tensor:
        return priorities(self.records, self._times, self._policies)

    @functools.cached_property
    def low_score(self) -> Tensor:
        if self.records.shape[1] <= SCORE:
            return torch.zeros_like(self.ids, dtype=torch.bool)
        scores = scores_at(self.records, _at(self._times, self.tables), _at(self._policies.half_life, self.tables))
        return scores < _at(self._policies.min_score, self.tables)

    @property
    def rank(self) -> list[Tensor]:
        return [self.priority, self.last_seen, self.ids]


class Selection:
    """One choice of rows from the `wanted` tables of an index. A row is stale below its table's cutoff.

    Ranking every id would be slow, so a sample first sets a threshold for each group that has a quota: a priority and
    a time that a few more than the quota should fall under. One scan shortlists the rows under their threshold, and
    only those are ranked. In the rare case that too few turn up, the threshold is lifted and the scan repeated, so the
    result is exact.
    """

    def __init__(
        self,
        index: Index,
        policies: Policies,
        times: Sequence[int],
        cutoffs: Sequence[int],
        wanted: Tensor,
        quotas: Tensor | None = None,
    ) -> None:
        """`quotas` takes so many admitted ids from each table by its order, in place of all its other rules."""
        self._fixed = None if quotas is None else torch.stack([torch.zeros_like(quotas), quotas], 1)
        self._index, self._policies, self._times = index, policies, index.sizes.new_tensor(times)
        self._sizes = sizes = index.sizes[: len(cutoffs)] * wanted
        self._everything = wanted.new_tensor([cutoff > INT64_MAX for cutoff in cutoffs])
        self._below = sizes.new_tensor([min(max(cutoff, INT64_MIN), INT64_MAX) for cutoff in cutoffs])
        self._expires = max(cutoffs, default=INT64_MIN) > INT64_MIN
        self._has_floors = quotas is None and index.width > SCORE and bool(policies.min_score.any())
        self._ranked = (sizes > policies.capacity) | (policies.evict_share * sizes > 0) if quotas is None else sizes > 0
        self._thresholds = sizes.new_full((len(sizes), 2, 2), INT64_MIN)
        """By table and admission: a priority, and a time for the ids that have just that priority."""

    def rows(self, pinned: Tensor, rowless: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that go, and their causes. Those of `rowless` ids go first of all that go for capacity."""
        policies = self._policies
        if bool(self._ranked.any()):
            self._set_thresholds(len(pinned))
        elif not (len(rowless) or bool(policies.min_keep.any() | policies.min_score.any())):  # the TTL alone decides
            rows = self._shortlist()[0]
            rows = rows[~torch.isin(rows, pinned)] if len(pinned) else rows
            return rows, torch.full_like(rows, _TTL, dtype=torch.uint8)
        while True:
            rows, _, population = self._shortlist()
            rows = torch.cat([rowless, rows[~torch.isin(rows, rowless)]]) if len(rowless) else rows
            evaluated = self._evaluate(self._index.records.index_select(0, rows))
            free = ~torch.isin(rows, pinned) if len(pinned) else torch.ones_like(rows, dtype=torch.bool)
            causes = torch.full_like(rows, _KEPT, dtype=torch.uint8)
            causes[: len(rowless)].masked_fill_(free[: len(rowless)], _CAPACITY)
            causes.masked_fill_(free & evaluated.low_score, _MIN_SCORE).masked_fill_(
                free & self._stale(evaluated), _TTL
            )
            excess, total = self._quotas(population - self._counts(evaluated.groups, causes != _KEPT))
            if not self._widen(self._counts(evaluated.groups, free & (causes == _KEPT)) < total):
                break
        for cause, quotas in (_CAPACITY, excess), (_SHARE, total - excess):
            causes[_lowest_of(free & (causes == _KEPT), evaluated.groups, quotas, evaluated.rank)] = cause
        evicted = causes != _KEPT
        sparable = evicted.clone()
        sparable[: len(rowless)] = False  # `min_keep` cannot give them a row
        spared = self._counts(evaluated.groups, evicted) - (population - self._policies.min_keep[:, None]).clamp_(min=0)
        spared[:, 0] = 0
        evicted[
            _lowest_of(
                sparable,
                evaluated.groups,
                spared * (self._policies.min_keep[:, None] > 0),
                [~evaluated.last_seen, ~evaluated.ids],
            )
        ] = False
        places = places_of(evicted)
        return _at(rows, places), _at(causes, places)

    def ranked(self, pinned: Tensor) -> tuple[Tensor, Tensor]:
        """Records that hold the lowest of each quota and a few more, in no order, and their priorities."""
        self._set_thresholds(len(pinned))
        while True:
            rows, priority, population = self._shortlist()
            evaluated = self._evaluate(records := self._index.records.index_select(0, rows))
            priority = evaluated.priority if priority is None else priority
            if len(pinned) or evaluated.admitted is not None:
                free = places_of((evaluated.groups & 1).bool() & ~torch.isin(rows, pinned))
                evaluated, priority = self._evaluate(records := records.index_select(0, free)), _at(priority, free)
            listed = torch.bincount(evaluated.tables, minlength=len(self._sizes))
            if not self._widen(listed[:, None] < self._quotas(population)[1]):
                return records, priority

    def _widen(self, short: Tensor) -> bool:
        """Lift the thresholds of the groups that came up short. Returns whether there were any to lift."""
        short = short & (self._thresholds[..., 0] < INT64_MAX)
        self._thresholds.masked_fill_(short[..., None], INT64_MAX)
        return bool(short.any())

    def _evaluate(self, records: Tensor) -> _Evaluated:
        return _Evaluated(records, self._policies, self._times)

    def _stale(self, evaluated: _Evaluated) -> Tensor:
        return (evaluated.last_seen < _at(self._below, evaluated.tables)) | _at(self._everything, evaluated.tables)

    def _going(self, evaluated: _Evaluated) -> Tensor:
        """Whether each goes whatever its rank."""
        going = self._stale(evaluated) if self._expires else torch.zeros_like(evaluated.ids, dtype=torch.bool)
        return going | evaluated.low_score if self._has_floors else going

    def _counts(self, groups: Tensor, members: Tensor) -> Tensor:
        """The number of members in each group, by table and admission."""
        return torch.bincount((groups + 1) * members, minlength=2 * len(self._sizes) + 1)[1:].view(-1, 2)

    def _quotas(self, left: Tensor) -> tuple[Tensor, Tensor]:
        """How many go for capacity, and how many for capacity or share."""
        if self._fixed is not None:
            return (fixed := self._fixed.minimum(left)), fixed
        excess = (left - self._policies.capacity[:, None]).clamp_(min=0)
        share = left * self._policies.evict_share[:, None] * (1 + 1e-12)  # or 0.29 of 100 would be just below 29
        return excess, torch.maximum(excess, share.long())

    def _set_thresholds(self, pins: int) -> None:
        if len(self._index.records) <= _SAMPLE:
            self._thresholds.masked_fill_(self._ranked[:, None, None], INT64_MAX)
            return
        sample = self._index.records[:: len(self._index.records) // _SAMPLE | 1]
        evaluated = self._evaluate(sample[sample[:, META] != 0])
        kept = ~self._going(evaluated)
        sampled, left = self._counts(evaluated.groups, torch.ones_like(kept)), self._counts(evaluated.groups, kept)
        scale = (self._sizes.double() / sampled.sum(1).clamp(min=1))[:, None]
        expected = (self._quotas((left * scale).long())[1] + pins) / scale
        deviation = (left * (1 - left / sampled.sum(1, keepdim=True).clamp(min=1))).sqrt()  # of how many are left
        quotas = (expected + 5 * (expected.sqrt() + deviation) + 8).long() * self._ranked[:, None]
        chosen = _lowest_of(kept, evaluated.groups, quotas, evaluated.rank)
        groups, priority = evaluated.groups[chosen], evaluated.priority[chosen]
        highest, latest = self._thresholds.view(-1, 2).unbind(1)
        highest.scatter_reduce_(0, groups, priority, "amax")
        times = evaluated.last_seen[chosen].masked_fill_(priority < highest[groups], INT64_MIN)
        latest.scatter_reduce_(0, groups, times, "amax")

    def _shortlist(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """The rows that go anyway or are under their threshold, their priorities if known, and each group's size."""
        policies, population = self._policies, self._sizes.new_zeros((len(self._sizes), 2))
        latest = self._thresholds[:, 1, 1]
        scanned = self._everything | (latest == INT64_MAX) | (policies.min_score > 0) & self._has_floors
        scanned |= self._ranked & ~policies.by_age
        scanned |= policies.gated & (self._ranked | (policies.min_keep > 0))
        scanned &= self._sizes > 0
        thresholds = self._thresholds.masked_fill(~scanned[:, None, None], INT64_MIN)
        rows, ranks = [self._sizes[:0]], [self._sizes[:0]]
        for start, records in chunks(self._index) if bool(scanned.any()) else ():
            evaluated = self._evaluate(records)
            listed = under(records, evaluated.priority, evaluated.admitted, thresholds)
            if policies.any_gated:
                population += self._counts(evaluated.groups, _in_tables(records, scanned))
            if self._expires or self._has_floors:
                listed |= self._going(evaluated) & _in_tables(records, scanned)
            ranks.append(_at(evaluated.priority, places := places_of(listed)))
            rows.append(places.add_(start))
        population[:, 1] = self._sizes - population[:, 0]
        # For the other tables time alone decides, and the index has a kernel for that.
        below = torch.maximum(self._below, latest + (latest > INT64_MIN))
        if bool((below.masked_fill_(scanned | (self._sizes == 0), INT64_MIN) > INT64_MIN).any()):
            return torch.cat([*rows, self._index.older(below)]), None, population
        return torch.cat(rows), torch.cat(ranks), population


def _lowest_of(members: Tensor, groups: Tensor, quotas: Tensor, keys: Sequence[Tensor]) -> Tensor:
    if not bool((quotas > 0).any()):
        return groups[:0]
    return lowest((groups + 1) * members, torch.cat([quotas.new_zeros(1), quotas.flatten()]), keys)


def _at(values: Tensor, places: Tensor) -> Tensor:
    return values.gather(0, places)  # several times quicker than values[places]
