"""What each TTL would have done to a dataset.

Everything follows from the gaps between an id's sightings in time order. The dataset is spilled to disk in buckets by
id, and each bucket is sorted on its own, which suits the cache. A bucket that is too large for memory, as a very hot id
makes it, is taken in slices of time, with each id's last sighting carried from one slice into the next.
"""

import os
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import gettempdir

import numpy as np
import pyarrow as pa

from lastseen_core.batch.traffic import COUNT, binned, histogram_of
from lastseen_core.errors import InvalidInput, LastseenError, TooLarge
from lastseen_core.policy.clock import GUARDED_SIZE, witnessed
from lastseen_core.settings import Settings
from lastseen_core.stats.recommend import DEFAULT_BUDGET, Verdict, check_budget, default_ttls, recommend
from lastseen_core.units import INT64_MAX, INT64_MIN
from lastseen_service.advisor.memory import BYTES_PER_WEIGHT, DEFAULT_OPTIMIZER, RowBytes
from lastseen_service.advisor.peak import RankedTimes, Ranks, peak_rows
from lastseen_service.advisor.replay import replayers
from lastseen_service.advisor.sample import Sample
from lastseen_service.advisor.sizing import Size, Sizer, Split, advise_sizes, rows_within
from lastseen_service.advisor.spill import Scratch, Spill
from lastseen_service.datasets.columns import Ints
from lastseen_service.datasets.reader import Dataset, Progress

MOST_TTLS = 100

_PART_ROWS = 1 << 18
_SLICE_ROWS = 1 << 21
_THREADS = min(os.cpu_count() or 1, 4)


@dataclass(frozen=True)
class Outcome:
    """What one TTL would have done to one table."""

    ttl: int
    stale: int
    returns: int
    peak_rows: int
    peak_bytes: int  # Of the weights alone.


@dataclass(frozen=True)
class TableAdvice:
    """The advice for one table: its traffic, the outcome of each TTL, and the one recommended."""

    events: int
    distinct: int
    empty_ids: int
    span: int  # From the table's first sighting to its last, less any stray early ones.
    verdict: Verdict
    recommended_ttl: int | None
    ttls: list[Outcome]


@dataclass(frozen=True)
class Advice:
    """The advice for a whole dataset. Its fields are those of `lastseen advise --json`."""

    unit: str
    start: int
    now: int
    dim: int
    budget: float
    bad_rows: int
    tables: dict[str, TableAdvice]
    optimizer: str
    row_bytes: RowBytes
    sizes: dict[str, list[Size]] = field(default_factory=dict)
    split: Split | None = None


def advise(
    dataset: Dataset,
    *,
    ttls: Sequence[int] | None = None,
    dim: int = 64,
    budget: float = DEFAULT_BUDGET,
    optimizer: str = DEFAULT_OPTIMIZER,
    rows: Sequence[int] = (),
    memory: int | None = None,
    batch_size: int | None = None,
    reading: Progress = lambda share: None,
    measuring: Progress = lambda share: None,
    replaying: Progress = lambda share: None,
) -> Advice:
    check_budget(budget)
    row = RowBytes.of(dim, optimizer)
    if not rows and not memory:
        return _measure(dataset, {}, ttls, dim, budget, optimizer, reading, measuring)
    if memory:
        rows_within(memory, len(dataset.tables), row)
    samples = {table: Sample() for table in dataset.tables}
    with replayers() as pool:
        advice = _measure(dataset, samples, ttls, dim, budget, optimizer, reading, measuring)
        sizers = {
            table: Sizer(table, sample, advice.tables[table].distinct, dataset.unit, row, batch_size, pool)
            for table, sample in samples.items()
            if sample.events
        }
        sizes, split = advise_sizes(sizers, sorted(set(rows)), memory, row, replaying)
    return replace(advice, sizes=sizes, split=split)


def _measure(
    dataset: Dataset,
    samples: dict[str, Sample],
    ttls: Sequence[int] | None,
    dim: int,
    budget: float,
    optimizer: str,
    reading: Progress,
    measuring: Progress,
) -> Advice:
    """The outcome of each TTL. The same pass over the dataset fills any `samples`."""
    if ttls and len(set(ttls)) > MOST_TTLS:
        raise TooLarge(f"{len(set(ttls))} TTLs were given; the limit is {MOST_TTLS}")
    # Once glibc has freed a block this large, it reuses the memory of smaller ones, and spares us half the page faults.
    np.empty(30 << 20, np.uint8)
    try:
        with closing(Scratch()) as scratch, ThreadPoolExecutor(_THREADS) as pool:
            spills = {table: Spill(scratch) for table in dataset.tables}
            periods = _spill(dataset, spills, samples, pool, reading)
            start, now = min(p.first for p in periods.values()), _now(periods.values(), dataset.unit)
            if now - start >= 2**62:
                raise InvalidInput(f"the times run from {start} to {now}, over 2^62 apart; check the time column")
            spans = {table: period.span(now) for table, period in periods.items()}
            candidates = sorted(set(ttls or default_ttls(dataset.unit, max(spans.values()))))
            tables = {}
            for index, (table, spill) in enumerate(spills.items()):
                gaps = _Gaps(spill, candidates, start, now)
                with closing(gaps.scratch):
                    for share in gaps.measure(pool):
                        measuring((index + share) / len(spills))
                    outcomes = gaps.outcomes(pool, dim)
                span = spans.get(table, 0)
                returns = [outcome.returns for outcome in outcomes]
                choice = recommend(candidates, returns, events=gaps.events, span=span, budget=budget)
                empty = dataset.skipped.empty_ids[table]
                tables[table] = TableAdvice(gaps.events, gaps.distinct, empty, span, *choice, outcomes)
    except OSError as error:
        raise LastseenError(
            f"cannot keep working files in {gettempdir()} ({error.strerror}); "
            "set TMPDIR to a disk with 34 bytes free for each sighting"
        ) from None
    row = RowBytes.of(dim, optimizer)
    return Advice(dataset.unit, start, now, dim, budget, dataset.skipped.bad_rows, tables, optimizer, row)


class _Period:
    """The period in which one table's sightings took place."""

    def __init__(self) -> None:
        self.first, self.last = INT64_MAX, INT64_MIN
        self.histograms: list[Ints] = []
        self._sample: list[Ints] = []

    def add(self, times: Ints) -> None:
        self.first, self.last = min(self.first, int(times.min())), max(self.last, int(times.max()))
        self._sample.append(times[:: len(times) // 256 + 1].copy())

    def span(self, now: int) -> int:
        """The period's length, up to `now`.

        A few stray early times, such as a 0 for "unknown", must not make a short dataset pass for a long one.
        """
        sample = np.sort(np.concatenate(self._sample))
        busy = int(sample[len(sample) // 20])
        last = max(min(self.last, now), self.first)
        return last - (busy if busy - self.first > last - busy else self.first)


def _now(periods: Collection[_Period], unit: str) -> int:
    """The time that the sightings bear witness to, as in a model. Strays count as seen then."""
    cells, (retention, _) = np.concatenate([each for p in periods for each in p.histograms]), _defaults(unit).retentions
    now = witnessed(*binned(cells[:, :COUNT], cells[:, COUNT], 0), retention)
    return max(period.last for period in periods) if now is None or cells[:, COUNT].sum() <= GUARDED_SIZE else now


def _defaults(unit: str) -> Settings:
    return Settings.parse({"unit": unit})


def _spill(
    dataset: Dataset, spills: dict[str, Spill], samples: dict[str, Sample], pool: ThreadPoolExecutor, progress: Progress
) -> dict[str, _Period]:
    periods = defaultdict[str, _Period](_Period)
    writes: deque[Future[None]] = deque()
    max_gap = _defaults(dataset.unit).max_gap

    def write(table: str, ids: Ints, times: Ints) -> None:
        spills[table].add(ids, times)
        periods[table].histograms.append(histogram_of(times, None, max_gap))

    for chunk in dataset.chunks(progress):
        periods[chunk.table].add(chunk.times)
        writes.append(pool.submit(write, chunk.table, chunk.ids, chunk.times))
        if samples:
            samples[chunk.table].add(chunk.ids, chunk.times)
        if len(writes) > 2 * _THREADS:
            writes.popleft().result()
    for written in writes:
        written.result()
    if not periods:
        raise dataset.nothing_found()
    return periods


class _Gaps:
    """The gaps between each id's sightings in one table, with times counted from the dataset's start."""

    def __init__(self, spill: Spill, ttls: list[int], start: int, now: int) -> None:
        self._spill, self._ttls, self._start, self._span = spill, ttls, start, now - start
        self._capped = [min(ttl, self._span) for ttl in ttls]  # The same outcomes, and nothing overflows.
        self._parts = spill.parts(_PART_ROWS)
        self.events, self.distinct = sum(size for _, size in self._parts), 0
        self.scratch = Scratch()
        self._inserts, self._expiries = (
            RankedTimes(self.scratch, self._span, len(ttls), self.events) for _ in range(2)
        )
        self._ages = np.zeros(len(ttls) + 1, np.int64)  # Ids by the rank of their age at the end.

    def measure(self, pool: ThreadPoolExecutor) -> Iterator[float]:
        """Measure every gap, yielding the share done."""
        for done, ages in enumerate(pool.map(self._measure_part, self._parts), 1):
            self._ages += ages
            yield done / len(self._parts)
        self.distinct = int(self._ages.sum())
        list(pool.map(RankedTimes.finish, (self._inserts, self._expiries)))

    def outcomes(self, pool: ThreadPoolExecutor, dim: int) -> list[Outcome]:
        peaks = pool.map(partial(peak_rows, self._inserts, self._expiries), range(len(self._capped)), self._capped)
        return [
            Outcome(
                ttl,
                stale=int(self._ages[rank + 1 :].sum()),
                returns=int(self._inserts.before(rank)[-1]) - self.distinct,
                peak_rows=peak,
                peak_bytes=peak * dim * BYTES_PER_WEIGHT,
            )
            for rank, (ttl, peak) in enumerate(zip(self._ttls, peaks, strict=True))
        ]

    def _measure_part(self, part: tuple[range, int]) -> Ints:
        infinite = len(self._ttls)  # The rank of the gap before an id's first sighting, and after its last.
        carried = np.empty((0, 2), np.int64)
        for pieces in self._slices(*part):
            rows = np.concatenate([carried, *pieces])
            coded = pa.array(np.ascontiguousarray(rows[:, 0])).dictionary_encode()
            times = np.minimum(rows[:, 1], self._start + self._span) - self._start
            codes, times = _sort(coded.indices.to_numpy().astype(np.int64), times, self._span)
            lasts = np.append(np.flatnonzero(codes[1:] != codes[:-1]), len(codes) - 1)
            ranks = self._rank(np.diff(times))
            ranks[lasts[:-1]] = 0
            gaps = np.flatnonzero(ranks)
            # Codes follow first appearance, so the carried ids have the lowest.
            firsts = np.append(0, lasts[:-1] + 1)[len(carried) :]
            self._inserts.add(times[firsts], np.full(len(firsts), infinite, np.uint8))
            self._inserts.add(times[gaps + 1], ranks[gaps])
            self._expiries.add(times[gaps], ranks[gaps])
            carried = np.stack([coded.dictionary.to_numpy(), times[lasts] + self._start], axis=1)
        last_seen = carried[:, 1] - self._start
        self._expiries.add(last_seen, np.full(len(last_seen), infinite, np.uint8))
        return np.bincount(self._rank(self._span - last_seen), minlength=infinite + 1)

    def _rank(self, gaps: Ints) -> Ranks:
        ranks = np.zeros(len(gaps), np.uint8)
        for ttl in self._capped:
            ranks += gaps > ttl
        return ranks

    def _slices(self, buckets: range, size: int) -> Iterator[list[Ints]]:
        if size <= _SLICE_ROWS:
            yield list(self._spill.read(buckets))
            return
        stride = max(_SLICE_ROWS // 256, 1)
        sample = np.sort(np.concatenate([piece[::stride, 1].copy() for piece in self._spill.read(buckets)]))
        step = max(len(sample) * _SLICE_ROWS // (2 * size), 1)
        low = self._start
        for high in np.unique(np.append(sample[step::step], INT64_MAX)).tolist():
            pieces = [p[(p[:, 1] >= low) & (p[:, 1] <= high)] for p in self._spill.read(buckets)]
            if any(map(len, pieces)):
                yield pieces
            low = high + 1


def _sort(codes: Ints, times: Ints, span: int) -> tuple[Ints, Ints]:
    """Sort by code, then time. Packing both into one integer is several times faster than sorting by two keys."""
    distinct = None
    if span.bit_length() + len(codes).bit_length() > 63:
        distinct, times = np.unique(times, return_inverse=True)
        span = len(distinct)
    bits = span.bit_length()
    packed = codes << bits | times
    packed.sort()
    times = packed & ((1 << bits) - 1)
    return packed >> bits, times if distinct is None else distinct[times]
