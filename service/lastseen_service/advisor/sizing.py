"""What each policy would have done in a table of a given size, and the sizes that suit a memory budget."""

from bisect import insort
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice
from math import log2
from typing import Any

from lastseen_core.errors import InvalidInput
from lastseen_service.advisor.memory import RowBytes, split
from lastseen_service.advisor.replay import PROCESSES, Replay
from lastseen_service.advisor.sample import Sample
from lastseen_service.datasets.reader import Progress

ADMIT_AFTER = 2
POLICIES = [(policy, admits) for admits in (False, True) for policy in ("auto", "lru", "lfu", "ttl")]

# A replay takes enough of the ids to have this many sightings, ids and rows.
_SIGHTINGS, _IDS, _ROWS = 1 << 18, 1 << 14, 1 << 11
_FEWEST_ROWS = 500  # With fewer in a sample, its returns can be over 5% out.
_STEPS, _SMALLEST_BATCH, _ROWS_FOR_A_SIGHTING = 1000, 256, 4
_LADDER = 4


@dataclass(frozen=True)
class Trial:
    """What one policy would have done at one size. `settings` are those of the `Tracker` that does it."""

    policy: str
    admit_after: int | None
    ttl: int | None
    returns: int
    bytes: int
    settings: dict[str, Any]


@dataclass(frozen=True)
class Size:
    """One size of one table, with the policies tried at it."""

    rows: int
    batch_size: int
    sampled: float  # The share of the ids that was replayed.
    rough: bool
    best: Trial
    policies: list[Trial]


@dataclass(frozen=True)
class Split:
    """A memory budget, spent: each table's size, and the curve that it was chosen on, both for `auto`."""

    memory: int
    bytes: int
    returns: int
    tables: dict[str, Size]
    curves: dict[str, list[Size]]


@dataclass(frozen=True)
class Sizer:
    """Replays one table's sample at any size."""

    table: str
    sample: Sample
    distinct: int
    unit: str
    row: RowBytes
    batch_size: int | None
    pool: Executor

    def size(self, rows: int, policies: Sequence[tuple[str, bool]], done: Callable[[], None]) -> Size:
        sample = self.sample
        wanted = max(_SIGHTINGS / sample.events, _IDS / self.distinct, _ROWS / rows)
        stream = sample.stream(min(1 if wanted > 0.25 else wanted, sample.share))
        if not len(stream.ids):
            raise InvalidInput(
                f"a table of {self.distinct:,} ids with {sample.events:,} sightings has too few ids to be sampled; "
                "leave its column out, or use a shorter log"
            )
        batch_size = self.batch_size or _usual_batch_size(sample.events, rows)
        replay = Replay(self.table, stream, batch_size)
        share = (replay.distinct + stream.hot) / self.distinct
        # Rows past twice the ids change nothing, and would take memory.
        scaled = max(round(min(rows, 2 * self.distinct) * share) - stream.hot, 1)
        fits, runs = rows >= self.distinct, []
        for policy, admits in policies:
            settings: dict[str, Any] = {"unit": "step", "order": policy}
            if policy == "ttl":  # A tracker's steps are the optimizer's, so a log's own count as seconds.
                unit = "s" if self.unit == "step" else self.unit
                settings = {"unit": unit, "order": "lru", "ttl": replay.longest_ttl(scaled, admits=admits)}
            settings |= {"admit_after": ADMIT_AFTER} if admits else {}
            runs.append((policy, settings, (admits or not fits) and self.pool.submit(replay.returns, scaled, settings)))
        trials = []
        for policy, settings, run in runs:
            returns, after = round(run.result() / share) if run else 0, settings.get("admit_after")
            memory = self.row.of_table(rows, admits=bool(after))
            trials.append(Trial(policy, after, settings.get("ttl"), returns, memory, settings))
            done()
        rough = share < 1 and scaled < _FEWEST_ROWS and not fits
        return Size(rows, batch_size, share, rough, min(trials, key=lambda trial: trial.returns), trials)


def rows_within(memory: int, tables: int, row: RowBytes) -> int:
    """The rows that a budget buys for these tables, beside their fallback rows."""
    if (rows := memory // row.total - tables) < tables:
        raise InvalidInput(
            f"--memory is {memory:,} bytes, but one row for each table takes {tables * row.of_table(1):,}; "
            "give a size with its unit, such as 8GB"
        )
    return rows


def advise_sizes(
    sizers: Mapping[str, Sizer], rows: Sequence[int], memory: int | None, row: RowBytes, progress: Progress
) -> tuple[dict[str, list[Size]], Split | None]:
    """Every policy at each of `rows` for each table, and the split of `memory`."""
    budget = rows_within(memory, len(sizers), row) if memory else 0
    ladders = {table: _ladder(sizer.distinct, budget, len(sizers)) for table, sizer in sizers.items() if memory}
    total = len(sizers) * len(rows) * len(POLICIES) + sum(len(ladder) + 1 for ladder in ladders.values())
    counts = count(1)

    def replayed(wanted: Mapping[str, Sequence[int]], policies: Sequence[tuple[str, bool]]) -> dict[str, list[Size]]:
        """A few sizes at a time, which keeps the processes busy and holds few streams."""

        def one(job: tuple[str, int]) -> Size:
            return sizers[job[0]].size(job[1], policies, lambda: progress(next(counts) / total))

        with ThreadPoolExecutor(PROCESSES) as threads:
            sizes = threads.map(one, [(table, n) for table, own in wanted.items() for n in own])
            return {table: list(islice(sizes, len(own))) for table, own in wanted.items() if own}

    compared = replayed(dict.fromkeys(sizers, rows), POLICIES)
    if not memory:
        return compared, None
    curves = replayed(ladders, POLICIES[:1])
    shares = split({table: _points(curve, sizers[table]) for table, curve in curves.items()}, budget)
    for table, (size,) in replayed({t: [n] for t, n in shares.items() if n not in ladders[t]}, POLICIES[:1]).items():
        insort(curves[table], size, key=lambda size: size.rows)
    chosen = {table: next(size for size in curves[table] if size.rows == n) for table, n in shares.items()}
    spent, returns = (sum(getattr(size.best, field) for size in chosen.values()) for field in ("bytes", "returns"))
    return compared, Split(memory, spent, returns, chosen, curves)


def _points(curve: list[Size], sizer: Sizer) -> list[tuple[int, int]]:
    """Below the smallest size tried, the returns rise to every sighting but each id's first."""
    points = [(size.rows, size.best.returns) for size in curve]
    return [(1, max(sizer.sample.events - sizer.distinct, points[0][1])), *points] if points[0][0] > 1 else points


def _ladder(distinct: int, budget: int, tables: int) -> list[int]:
    """Sizes down from the most that a table could get or use, to well below an even share."""
    top = min(distinct, budget)
    if tables == 1:
        return sorted({max(top >> step, 1) for step in range(3)})
    bottom = min(top, budget // tables) / 8
    steps = max(_LADDER, round(log2(top / bottom)))
    return sorted({max(round(top * (bottom / top) ** (step / steps)), 1) for step in range(steps + 1)})


def _usual_batch_size(events: int, rows: int) -> int:
    """A power of two that makes up to 1,000 steps, unless such a batch would be over a quarter of the table."""
    wanted = max(1 << (events // _STEPS).bit_length(), _SMALLEST_BATCH)
    return min(wanted, max(1 << (rows // _ROWS_FOR_A_SIGHTING).bit_length() >> 1, _SMALLEST_BATCH))
