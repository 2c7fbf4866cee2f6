"""What `order="auto"` learns: how often ids of each age and count are seen again, table by table.

It follows LHD (Beckmann, Chen and Cidon, NSDI 2018). An id's class is its age and its count, each on a logarithmic
scale. The count includes sightings from before an eviction, which the sketch remembers. At each round, every id in a
sample adds one exposure to the class that it was in at the round before, and the sightings that it has had since.
Evicted ids stay in the sample, or the classes that go first would never be seen to do well.

Each round also tries the rates on the sample: were the ids that they ranked lowest seen again more often than the
oldest? While they were, the table goes by age.

It learns only at rounds, and samples by a fixed hash. So it does not depend on how batches were merged, nor on the
order of an index's rows.
"""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from lastseen_core.columns import Array
from lastseen_core.index.base import Index, Keys, chunks, counts_of, places_of
from lastseen_core.layout import AGES, CLASSES, COUNTS, ID, LAST_SEEN, META, SAMPLE_WIDTH, TABLE_MASK
from lastseen_core.policy import classes, evidence
from lastseen_core.policy.evidence import TRIALS
from lastseen_core.policy.ranking import lowest_on_host
from lastseen_core.policy.sketch import Sketch
from lastseen_core.units import INT64_MIN

_TABLE, _ID, _LAST_SEEN, _TOTAL, _BASELINE, _CLASS = range(SAMPLE_WIDTH)
"""A sampled id at the last round: its count with the sketch's, its count in the index, and its class."""

_TRIED_SHARE = 8
_MOST_SAMPLED, _SAMPLED_IN_A_TABLE = 1 << 15, (256, 8192)
_EVICTED_PER_SAMPLED = 2
_SPREAD = 0x5851F42D4C957F2D


class Learned:
    """The evidence of one partition, the rates that follow from it, and the sketch. All are on the host."""

    def __init__(self) -> None:
        self.sketch = Sketch()
        self.sample: Array = np.empty((SAMPLE_WIDTH, 0), np.int64)
        self.evidence: Array = np.empty((0, 2, AGES, COUNTS), np.float32)
        """For each table that learns, the sightings and the exposures of each class."""
        self.rates: Array = np.empty((0, AGES, COUNTS), np.float32)
        """Sightings, as a multiple of the table's average. They are 0 in a table that has too little evidence."""
        self.tables: Array = np.empty(0, np.int64)
        self._places = self._salts = self.tables
        self.ready: Array = np.empty(0, bool)
        """By table number, whether it has enough evidence, and its rates have done no worse than age alone."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.sketch.slots, self.sample, self.evidence, self.rates))

    def configure(self, names: Sequence[str], learns: Sequence[bool]) -> None:
        """A table that stops learning forgets what it had learnt."""
        flags, was, before = np.array(learns, bool), self.tables, self.evidence
        salts = [xxhash.xxh64_intdigest(name.encode(errors="replace")) >> 1 for name in names[len(self._salts) :]]
        self._salts = np.append(self._salts, np.array(salts, np.int64))
        self.tables, self._places = np.flatnonzero(flags), (flags.cumsum() - 1).clip(0)
        if not np.array_equal(was, self.tables):
            self.evidence = np.zeros((len(self.tables), *before.shape[1:]), np.float32)
            self.evidence[self._places[was][flags[was]]] = before[flags[was]]
            self.sample = self.sample.compress(flags[self.sample[_TABLE]], 1)
        self._estimate()

    def totals(self, records: Tensor) -> Tensor:
        """Each record's count, with the one that its id had when it was last evicted."""
        return torch.from_numpy(self._totals(_host(records))[1]).to(records.device)

    def remember(self, records: Tensor) -> None:
        """Write the counts of ids that are about to be forgotten to the sketch."""
        self.sketch.write(*self._totals(_host(records)))

    def rates_of(self, records: Tensor, times: Tensor, *, discounted: bool = False) -> Tensor:
        """How often each id can expect to be seen, against the average. `times` has each table's own."""
        own = _host(records)
        found = classes.rates(own, self._totals(own)[1], _host(times), self._places, self.rates.ravel(), discounted)
        return torch.from_numpy(found).to(records.device)

    def learn(self, indexes: Sequence[Index], going: Sequence[Tensor], times: Array) -> None:
        """Take one round into account, before the rows that are `going` leave each index."""
        old, sizes = self.sample, _host((indexes[0].sizes + indexes[1].sizes)[: len(times)])
        counts, absent = np.zeros_like(old[_ID]), np.ones(len(old[_ID]), bool)
        for index in filter(len, indexes):
            columns = old[_TABLE], np.arange(len(counts) + 1), old[_ID]
            rows = index.find(Keys(*(torch.from_numpy(column).to(index.device) for column in columns)))
            present = _host(rows) >= 0
            counts += _host(counts_of(index.records[:, META].gather(0, rows.clamp(min=0)))) * present
            absent &= ~present
        self._add_evidence(old, np.maximum(counts - old[_BASELINE], 0))

        wanted = min(max(_MOST_SAMPLED // len(self.tables), _SAMPLED_IN_A_TABLE[0]), _SAMPLED_IN_A_TABLE[1])
        bounds = np.full_like(sizes, INT64_MIN)
        shares = (wanted << 30) // np.maximum(sizes[self.tables], wanted)
        bounds[self.tables] = (shares - 1 - (1 << 29)) << 34 | ((1 << 34) - 1)
        gone = np.flatnonzero(absent & (old[_ID] * _SPREAD <= bounds[old[_TABLE]]))
        quotas = np.full_like(sizes, _EVICTED_PER_SAMPLED * wanted)
        youngest = lowest_on_host(old[_TABLE][gone], quotas, [~old[_LAST_SEEN][gone], old[_ID][gone]])
        evicted = old.take(gone[youngest], 1)
        evicted[_BASELINE] = 0
        live = [self._sampled(index, rows, bounds) for index, rows in zip(indexes, going, strict=True) if len(index)]
        self.sample = sample = np.concatenate([evicted, *live], 1)
        sample[_CLASS] = classes.classes(times[sample[_TABLE]], sample[_LAST_SEEN], sample[_TOTAL])

    def load(self, numbers: Array, cells: Array, values: Array, sample: Array) -> None:
        """Merge in what `save` gave, whose table `t` is number `numbers[t]` here. The larger of each value stays."""
        tables = numbers[cells // (2 * CLASSES)]
        known = np.isin(tables, self.tables)
        places = (self._places[tables] * 2 * CLASSES + cells % (2 * CLASSES))[known]
        np.maximum.at(self.evidence.reshape(-1), places, values[known])
        sample = np.vstack([numbers[sample[:, _TABLE]], sample.T[1:]])
        fresh = np.isin(sample[_TABLE], self.tables) & ~np.isin(sample[_TABLE], self.sample[_TABLE])
        self.sample = np.ascontiguousarray(np.concatenate([self.sample, sample.compress(fresh, 1)], 1))
        self._estimate()

    def save(self) -> tuple[Array, Array, Array]:
        """The cells of the evidence that are in use, numbered by table; their values; and a row for each sampled id."""
        used = np.flatnonzero(self.evidence)
        cells = self.tables[used // (2 * CLASSES)] * 2 * CLASSES + used % (2 * CLASSES)
        return cells, self.evidence.take(used), self.sample.T.copy()

    def _totals(self, records: Array) -> tuple[Array, Array]:
        return classes.totals(records, self._salts, self.sketch.slots)

    def _sampled(self, index: Index, going: Tensor, bounds: Array) -> Array:
        """The index's ids whose hash is within their table's bound, as columns of the sample."""
        widest = int(bounds.max())
        rows = _host(torch.cat([places_of(some[:, ID] * _SPREAD <= widest) + start for start, some in chunks(index)]))
        records = _host(index.records.index_select(0, torch.from_numpy(rows).to(index.device)))
        own = bounds[records[:, META] & TABLE_MASK]
        kept = np.flatnonzero((records[:, META] != 0) & (own > INT64_MIN) & (records[:, ID] * _SPREAD <= own))
        records, leaves = records.take(kept, 0), np.zeros(len(index.records), bool)
        meta, leaves[_host(going)] = records[:, META], True
        baselines = counts_of(meta) * ~leaves[rows[kept]]
        columns = meta & TABLE_MASK, records[:, ID], records[:, LAST_SEEN], self._totals(records)[1], baselines, meta
        return np.stack(columns)

    def _add_evidence(self, old: Array, sightings: Array) -> None:
        places, held = self._places[old[_TABLE]], np.flatnonzero(old[_BASELINE])
        cells = places * CLASSES + old[_CLASS]
        worth = classes.discounted(self.rates.take(cells[held]), old[_BASELINE][held])
        places, seen, keys = places[held], sightings[held] > 0, [old[_LAST_SEEN][held], old[_ID][held]]
        quotas = np.bincount(places, minlength=len(self.tables)) // _TRIED_SHARE
        firsts = (lowest_on_host(places, quotas, order) for order in ([worth.view(np.int32), *keys], keys))
        trials = [np.bincount(places[first][seen[first]], minlength=len(quotas)) for first in firsts]
        evidence.add_round(self.evidence, cells, sightings, np.stack(trials, 1))
        self._estimate()

    def _estimate(self) -> None:
        self.rates = np.zeros((len(self.tables), AGES, COUNTS), np.float32)
        self.ready = np.zeros(len(self._places), bool)
        if len(self.tables):
            ours, by_time = self.evidence[:, :, TRIALS, 0].T
            self.ready[self.tables] = evidence.estimate(self.evidence, self.rates) & (ours <= by_time + 1)


def _host(tensor: Tensor) -> Array:
    return tensor.contiguous().numpy(force=True)
