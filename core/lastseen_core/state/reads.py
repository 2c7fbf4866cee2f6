"""The operations that change nothing."""

import numpy as np

from lastseen_core.batch import spans
from lastseen_core.protocol.ids import LookUp, Lookup
from lastseen_core.protocol.log import Handlers
from lastseen_core.protocol.models import (
    CountNewer,
    Describe,
    NewerIds,
    PartitionDescription,
)
from lastseen_core.protocol.rounds import (
    Assess,
    Assessment,
    ListCandidates,
    PartitionCandidates,
    PartitionRanking,
    PartitionRounds,
    Rank,
    ReadRounds,
)
from lastseen_core.protocol.statistics import (
    CountAges,
    CountReturns,
    PartitionAdvice,
    PartitionAges,
    PartitionHistory,
    ReadHistory,
)
from lastseen_core.state import views
from lastseen_core.state.model import Model
from lastseen_core.stats.history import padded
from lastseen_core.units import INT64_MAX, INT64_MIN

HANDLERS: Handlers = {}
_RECENT_ROUNDS = 20


@Describe.handler(HANDLERS)
def describe(model: Model, operation: Describe) -> PartitionDescription:
    return {
        **model.timing(),
        "round": model.rounds.latest,
        "sightings": int(model.returns.tallies(len(model.tables.numbers))["events"].sum()),
        "recent": [
            {"round": r.round, "now": r.now, "stamp": r.stamp, "causes": r.causes, "admitted": r.admitted}
            for r in model.rounds.summaries[-_RECENT_ROUNDS:]
        ],
        "producers": model.producers.starting_with(operation.producers),
    }


@ReadRounds.handler(HANDLERS)
def read_rounds(model: Model, operation: ReadRounds) -> PartitionRounds:
    summaries = model.rounds.after(operation.after, operation.stamp)[: operation.limit]
    return {"rounds": [model.stored_round(summary) for summary in summaries]}


@CountAges.handler(HANDLERS)
def count_ages(model: Model, operation: CountAges) -> PartitionAges:
    now = model.clock if operation.now is None else operation.now
    counts = views.ages(model.tables, model.settings, INT64_MIN if now is None else now)
    named = dict(zip(model.tables.numbers, counts.tolist(), strict=True))
    return {"now": now, "boundaries": model.settings.boundaries, "counts": named}


@CountReturns.handler(HANDLERS)
def count_returns(model: Model, _: CountReturns) -> PartitionAdvice:
    names, span = list(model.tables.numbers), min(spans.length(model.spans, model.now), INT64_MAX)
    counts, periods = model.returns.report(len(names), model.now or 0), model.returns.periods(len(names))
    own = [
        min(spans.length(spans.within(some, first, last), model.now) for some in (model.spans, covered))
        for (first, last), covered in zip(periods.tolist(), model.traffic.spans(len(names)), strict=True)
    ]  # both have closed some gaps, and either may be the one that still shows a stray
    lengths = [min(length, INT64_MAX) for length in own]
    ttls = model.returns.ttls
    return {"now": model.now, "span": span, "spans": lengths, "ttls": ttls, "names": names, "counts": counts}


@ReadHistory.handler(HANDLERS)
def read_history(model: Model, _: ReadHistory) -> PartitionHistory:
    history, current = model.history, model.tables.sizes()
    clocks = [] if model.clock is None else [*history.clocks, max([model.now or 0, *history.clocks[-1:]])]
    sizes, peaks = (
        padded(points[: len(clocks)], len(current)).T
        for points in ([*history.sizes, list(current.values())], history.peaks)
    )
    counts = {"sizes": sizes, "peaks": np.maximum(sizes, peaks), "evicted": padded([history.evicted], len(current))[0]}
    return {"clocks": clocks, "names": list(current), "counts": counts}


@LookUp.handler(HANDLERS)
def look_up(model: Model, operation: LookUp) -> Lookup:
    return model.tables.lookup(operation.table, operation.ids, INT64_MIN if model.now is None else model.now)


@ListCandidates.handler(HANDLERS)
def list_candidates(model: Model, operation: ListCandidates) -> PartitionCandidates:
    now, cutoff = (model.clock if operation.now is None else operation.now) or 0, None
    if operation.min_bucket is not None:
        cutoffs = [INT64_MAX + 1, *views.bucket_cutoffs(model.settings, now)]
        cutoff = cutoffs[operation.min_bucket] if operation.min_bucket < len(cutoffs) else INT64_MIN
    chosen = model.candidates(operation, cutoff)
    listing = chosen.listing(operation.limit)
    listing["buckets"] = views.buckets(listing["last_seen"], model.settings, now)
    return {"listing": listing, "totals": dict(zip(model.tables.numbers, chosen.totals.tolist(), strict=True))}


@Rank.handler(HANDLERS)
def rank(model: Model, operation: Rank) -> PartitionRanking:
    now = model.now if operation.now is None else operation.now
    only = ["ids"] if model.settings.partitions == 1 else None  # the rest serves to join the partitions' lists
    return {
        "listing": views.next_to_go(model.tables, operation.counts, now or 0, only),
        "pins": dict(model.tables.pins),
    }


@Assess.handler(HANDLERS)
def assess(model: Model, operation: Assess) -> Assessment:
    """It costs no scan."""
    repeated = model.rounds.keyed(operation.key) is not None
    return {**model.timing(operation.now, operation.ttl), "changed": model.unchanged is not None, "repeated": repeated}


@CountNewer.handler(HANDLERS)
def count_newer(model: Model, operation: CountNewer) -> NewerIds:
    sizes = model.tables.sizes()
    return {"sizes": sizes, "newer": dict(zip(sizes, views.newer(model.tables, operation.now), strict=True))}
