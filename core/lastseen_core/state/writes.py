"""The operations that change a partition."""

from collections.abc import Callable

import numpy as np

from lastseen_core.batch.traffic import NO_TRAFFIC, Traffic, assumed, renumbered
from lastseen_core.errors import Conflict, HistoryLost, InvalidInput
from lastseen_core.limits import MAX_PINS
from lastseen_core.policy.causes import CAUSES
from lastseen_core.protocol.batches import Observe
from lastseen_core.protocol.ids import (
    Pin,
    Pins,
    Seed,
)
from lastseen_core.protocol.listing import listing_of
from lastseen_core.protocol.log import Handlers
from lastseen_core.protocol.models import (
    SetClock,
)
from lastseen_core.protocol.rounds import (
    Evict,
    ListCandidates,
    PartitionRound,
    Remove,
    RoundIds,
    SkipRounds,
)
from lastseen_core.state import views
from lastseen_core.state.model import Model
from lastseen_core.state.rounds import Summary
from lastseen_core.units import INT64_MAX, INT64_MIN

HANDLERS: Handlers = {}


@Observe.handler(HANDLERS)
def observe(model: Model, operation: Observe) -> None:
    batch, origin = operation.batch, operation.origin
    if (writer := origin.get("writer") if origin else None) in model.writers.abandoned:
        return
    if len(batch.spans):
        model.record_write(writer)
    counted = origin is None or (not operation.refreshes and model.producers.advance(origin))
    if model.clock is not None and len(batch.spans):
        time = min(model.clock, int(batch.spans[0, 0]))  # a stray must not put off the next point
        if model.history.due(time):
            model.history.add(time, list(model.tables.sizes().values()))
    model.accept(batch.spans)
    numbers = model.tables.number(batch.keys)
    traffic = batch.traffic if counted or operation.refreshes else NO_TRAFFIC._replace(coverage=batch.traffic.coverage)
    model.traffic.add(renumbered(traffic, numbers))
    if operation.refreshes:
        return model.tables.observe(numbers, model.tables.tracked(numbers, batch), counted=False)
    model.tables.observe(numbers, batch, counted)
    model.returns.observe(numbers, batch, counted)


@Seed.handler(HANDLERS)
def seed(model: Model, operation: Seed) -> None:
    model.record_write(operation.writer)
    model.accept(operation.spans)
    traffic = assumed(operation.spans, 1, 100)  # 0.1.0 logged only the spans
    if operation.histogram is not None and operation.coverage is not None:
        traffic = Traffic(operation.histogram, operation.coverage)
    model.traffic.add(renumbered(traffic, model.tables.number([operation.table])))
    if (last_seen := operation.last_seen) is None:
        last_seen = np.full(len(operation.ids), INT64_MIN if model.now is None else model.now)
    given = {"ids": operation.ids, "last_seen": last_seen, "count": operation.count, "admitted": operation.admitted}
    model.tables.seed(operation.table, given | ({} if operation.score is None else {"score": operation.score}))


@Pin.handler(HANDLERS)
def pin(model: Model, operation: Pin) -> Pins:
    tables, ids = model.tables, operation.ids
    before = tables.pins.get(operation.table, ids[:0])
    after = np.union1d(before, ids) if operation.pinned else np.setdiff1d(before, ids)
    if (total := sum(map(len, tables.pins.values())) + len(after) - len(before)) > MAX_PINS:
        raise InvalidInput(f"ids would make {total:,} pinned ids; the limit is {MAX_PINS:,} a model")
    tables.number([operation.table])
    tables.pins[operation.table] = after
    return {"total": len(after)}


@SetClock.handler(HANDLERS)
def set_clock(model: Model, operation: SetClock) -> None:
    model.pull_clock_back(operation.now)


@SkipRounds.handler(HANDLERS)
def skip_rounds(model: Model, operation: SkipRounds) -> None:
    model.rounds.skip_past(operation.past)


@Evict.handler(HANDLERS)
def evict(model: Model, operation: Evict) -> PartitionRound:
    if operation.writer in model.writers.abandoned:
        raise HistoryLost("a checkpoint has been loaded into the model since this run last did so")
    now = (model.now if operation.rowless_only else model.clock) if operation.now is None else operation.now
    if operation.rowless_only:
        return _commit(
            model, operation, now, lambda: views.without_rows(model.tables, operation.rowless or listing_of({}))
        )
    repeated, question = model.rounds.keyed(operation.key), ListCandidates(now, stopped=operation.stopped)
    answer = _commit(model, operation, now, lambda: model.candidates(question, rowless=operation.rowless))
    if not repeated:
        model.unchanged = None
        model.traffic.forget()
        model.traffic.discount_strays()
    return answer


@Remove.handler(HANDLERS)
def remove(model: Model, operation: Remove) -> PartitionRound:
    table, ids = operation.table, operation.ids
    if not model.rounds.keyed(operation.key) and len(
        pinned := np.intersect1d(ids, model.tables.pins.get(table, ids[:0]))
    ):
        raise Conflict(f"ids holds {pinned[0]}, which is pinned in table {table!r}; unpin it first")
    return _commit(model, operation, model.clock, lambda: views.removals(model.tables, table, ids))


def _commit(
    model: Model, operation: Evict | Remove, now: int | None, choose: Callable[[], views.RecordSet]
) -> PartitionRound:
    """Store the next round's ids, and only then forget them. In recovery they are already stored."""
    if earlier := model.rounds.keyed(operation.key):
        return model.stored_round(earlier)
    tables, number = model.tables, model.rounds.latest + 1
    if (ids := model.archive.fetch(number)) is None:
        rows, going = (chosen := choose()).rows, chosen.listing()
        again = isinstance(operation, Evict) and bool(operation.readmit)
        quiet = isinstance(operation, Evict) and operation.rowless_only  # its caller gives no rows on its answer
        admitted = (
            views.RecordSet(tables, [some[:0] for some in rows])
            if quiet
            else views.admissions(tables, rows, again=again)
        )
        ids = RoundIds(evicted=going, admitted=admitted.listing())
        model.archive.keep(number, ids)
    else:
        rows = [some for _, some in tables.locate(ids["evicted"])]
    before = list(tables.sizes().values())
    tables.evict(rows, model.times(now, operation.stopped) if isinstance(operation, Evict) else None)
    model.history.add_round(before, list(tables.sizes().values()))
    tables.announce(ids["admitted"])
    if isinstance(operation, Evict):
        tables.sketch_unadmitted()
    tables.compact()
    numbers, day = tables.number(ids["evicted"]["names"]), 24 * model.settings.hour
    policies = (tables.policies.each[n] for n in numbers)
    soon = [INT64_MAX if p.rows else min((now or 0) + (p.retention or day), INT64_MAX) for p in policies]
    model.returns.evicted(numbers, ids["evicted"]["offsets"], ids["evicted"]["ids"], soon)
    causes = np.bincount(ids["evicted"]["causes"], minlength=len(CAUSES)).tolist()
    summary = Summary(number, now, operation.stamp, operation.key, causes, len(ids["admitted"]["ids"]))
    model.rounds.add(summary, len(tables))
    return summary.with_ids(ids)
