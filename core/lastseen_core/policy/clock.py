"""What time it is, judged from the traffic, so that no single mistake in the data empties a table.

Time needs witnesses. The default `now` starts from the time that a fair share of recent sightings has reached, and
takes in later ones in two cases: they are within a twentieth of the TTL, or they carry on without a break and at
something like the usual rate. The rest are strays. On clean data that makes `now` the largest timestamp.

A table ages only while it gets traffic. A gap in its traffic is a silence if it is longer than the TTL, or longer than
a twentieth of it and out of the table's rhythm. Its time stops where a silence starts, until a TTL after it ends.

The service, each rank and `advise` all call these functions. Times are Python's integers here, so nothing overflows.
"""

import bisect
import itertools
from typing import NamedTuple

import numpy as np

from lastseen_core.batch.traffic import COUNT, FIRST, LAST
from lastseen_core.columns import Array

GUARDED_SIZE = 1000
"""The rules apply to a model, or a table, of more ids than this."""

_FAIR_SHARE = 0.02
_REFERENCE_SHARE = 0.1
_LEAST_RATE = 1 / 20
"""Of the usual rate. Strays are under a hundredth of it."""


def tolerance(retention: int) -> int:
    return retention // 20


def witnessed(cells: Array, counts: Array, retention: int) -> int | None:
    """The latest time that can be believed, from a histogram of recent sightings in order of its cells' starts."""
    if len(cells) < 2:
        return int(cells[0, LAST]) if len(cells) else None
    from_top, total = np.cumsum(counts[::-1], dtype=np.float64), counts.sum(dtype=np.float64)
    shares = [_FAIR_SHARE * total - 1, (_FAIR_SHARE + _REFERENCE_SHARE) * total]  # less one: of fifty, one is enough
    anchor, start = (max(len(cells) - 1 - int(from_top.searchsorted(share, "right")), 0) for share in shares)
    start = min(start, max(anchor - 2, 0))
    firsts, sizes = cells[start:, FIRST].tolist(), counts[start:].tolist()
    lasts, reached, anchor = (
        cells[start:, LAST].tolist(),
        np.maximum.accumulate(cells[:, LAST])[start:].tolist(),
        anchor - start,
    )
    near = tolerance(retention)
    rhythm = max((first - last for first, last in zip(firsts[1 : anchor + 1], reached, strict=False)), default=0)
    rate = sum(sizes[anchor > 0 : anchor + 1]) / max(reached[anchor] - reached[0], near // 4, 1)
    now: int = reached[anchor]
    for first, last, size in zip(firsts[anchor + 1 :], lasts[anchor + 1 :], sizes[anchor + 1 :], strict=True):
        needed = _LEAST_RATE * rate * (last - now) - 2
        if first - now > max(2 * rhythm, near) or (size < needed and _between(cells, counts, now, last) < needed):
            break
        now = max(now, last)
    return max([now, *(last for last in lasts if last <= firsts[anchor] + near)])


def _between(cells: Array, counts: Array, after: int, until: int) -> float:
    """About how many sightings lie in a stretch. Shuffled batches give cells that overlap, each with a part of them."""
    firsts, ends = cells[:, FIRST].astype(np.float64), cells[:, LAST] + 1.0
    inside = np.minimum(ends, until + 1.0) - np.maximum(firsts, after + 1.0)
    return float((counts * inside.clip(0) / (ends - firsts).clip(1)).sum())


class Silence(NamedTuple):
    """A stretch in which a table had no traffic. `end` is None while it lasts, and `start` if it never had any."""

    start: int | None
    end: int | None


def stopped_at(coverage: Array, now: int, retention: int) -> Silence | None:
    """The silence that keeps a table's time still at `now`, if any, from its joined coverage."""
    spans = [(first, min(last, now)) for first, last in coverage[:, : LAST + 1].tolist() if first <= now]
    if not spans:
        return Silence(None, None)
    gaps = [(before[1], after[0]) for before, after in itertools.pairwise(spans)]
    starts, near, last = [start for start, _ in gaps], tolerance(retention), spans[-1][1]

    def is_silence(start: int, end: int, *, lasting: bool) -> bool:
        """One that lasts is so as soon as the table is overdue. One that has ended must stand out clearly."""
        if end - start > retention:
            return True
        if end - start <= near or spans[0][0] >= start - near:  # with no traffic before it, it has no rhythm to break
            return False
        around = gaps[bisect.bisect_left(starts, start - retention) : bisect.bisect_right(starts, end + retention)]
        rhythm = max((until - since for since, until in around if since != start), default=0)
        return end - start >= rhythm if lasting else end - start > 2 * rhythm

    idle = is_silence(last, now, lasting=True)
    time = last if idle else now
    for (start, end), sightings in zip(gaps, itertools.accumulate(coverage[:, COUNT].tolist()), strict=False):
        if sightings > GUARDED_SIZE and time < end + retention and is_silence(start, end, lasting=False):
            return Silence(start, None if idle else end)
    return Silence(last, None) if idle else None
