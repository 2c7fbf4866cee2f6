"""Late reclaiming's own rounds: commit the ids that have lost their rows, and rank the next to go.

In a large model that takes long, so a ranking is used only from the turnover after the one that asked for it. One rank
can then leave the work to its sender's thread, and train meanwhile. The result is the same either way.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from lastseen._connection.retry import RETRY_SECONDS, retry
from lastseen._embeddings.rows import NO_IDS
from lastseen._sending.requests import Job
from lastseen._tracking.member import Member
from lastseen._tracking.reclaim import Reclaimer, joined_rowless
from lastseen._tracking.steps import Steps
from lastseen_core.columns import Array
from lastseen_core.errors import LastseenError, Unavailable
from lastseen_core.limits import MAX_BATCH_IDS
from lastseen_core.protocol.rounds import EVICT, RANKING, EvictRequest, Ranking, RankingRequest

LARGE_ROWS = 1 << 19
"""From this many rows in all, a model is large."""
_TURNOVER = 1 / 8
"""The share of a table's rows that new ids take between two rankings. The more it is, the staler a ranking gets."""
_RANKED = {False: 2.0, True: 2.5}
"""How many turnovers' worth are ranked, by whether the model is large. Some ids are seen again before their turn."""
_ROUND_SECONDS = 120.0


class _Outcome(NamedTuple):
    """The result of a turnover: the round that it committed, and the next ids to go."""

    round: int
    stamp: str
    ranking: Ranking


class Turnover:
    """One rank's side of those rounds. In an outage none of its calls raises, and rows go by their last use."""

    def __init__(self, member: Member, reclaimer: Reclaimer) -> None:
        self.rows: dict[str, int] = {}
        """The tables that reclaim late, each with its rows on all ranks together."""
        self.steps = Steps()
        self._member, self._reclaimer = member, reclaimer
        self._running: Future[_Outcome | None] | None = None
        self._told: dict[str, Array] = {}

    @property
    def sizes(self) -> dict[str, int]:
        """How many new ids make a turnover in each table."""
        share = min(_TURNOVER, MAX_BATCH_IDS / 8 / max(sum(self.rows.values()), 1))
        return {table: max(int(rows * share), 1) for table, rows in self.rows.items()}

    @property
    def _lags(self) -> bool:
        return sum(self.rows.values()) >= LARGE_ROWS

    def start(self, send: Callable[[Job | None], bool]) -> None:
        """Collective. `send` queues the batch that ends this step, with a job to follow it."""
        member, steps = self._member, self.steps
        member.sender.in_bulk = self._lags
        self.settle()
        if self._running:
            send(None)
            return
        self._install()
        rowless, mapped = self._reclaimer.rowless(), self._reclaimer.mapped
        steps.marks = [target.mapped.table.settled for target in mapped]
        counts = self._counts()
        if self._lags and member.ranks.world == 1:
            running: Future[_Outcome | None] = Future()
            if send(lambda now: _fulfil(running, lambda: self._ask(rowless, counts, now, _ROUND_SECONDS))):
                self._running, self._told = running, rowless
                self._reclaimer.forget_rowless()
            return
        send(None)

        def flushed() -> tuple[dict[str, Array], dict[str, int]]:
            member.sender.settle_unless_full(RETRY_SECONDS)
            return rowless, counts

        with contextlib.suppress(Unavailable), member.outage_counted(RETRY_SECONDS):
            shares = member.ranks.each(flushed)
            every = joined_rowless(own for own, _ in shares)
            counts = dict(sorted(pair for _, own in shares for pair in own.items()))
            outcome = member.ranks.first(lambda: self._ask(every, counts, member.sender.order.now, RETRY_SECONDS))
            self._take(outcome)
            if outcome is None:
                raise Unavailable("the service gave no ranking")
            self._reclaimer.forget_rowless()
        if not self._lags:
            self._install()

    def settle(self) -> None:
        """Wait for a round that the sender is still to run."""
        if running := self._running:
            if not running.done():
                with contextlib.suppress(Unavailable), self._member.outage_counted(RETRY_SECONDS):
                    if not wait([running], RETRY_SECONDS).done:
                        raise Unavailable("the service is slow to answer")
            if running.done():
                self._running = None
                self._take(outcome := running.result())
                for target in () if outcome else self._reclaimer.mapped:
                    target.mapped.table.note_rowless(self._told.pop(target.table, NO_IDS))

    def restart(self, steps: Steps) -> None:
        """Collective. Go on from a checkpoint."""
        self.steps, self._running = steps, None
        self.learn_pins()

    def learn_pins(self) -> None:
        """Collective."""
        self.settle()
        member, request = self._member, RankingRequest(counts=dict.fromkeys(self.rows, 0))
        with contextlib.suppress(LastseenError):
            if self.rows:
                self._pin(
                    member.ranks.first(lambda: member.remote.transport.call(RANKING, request, timeout=RETRY_SECONDS))
                )

    def _counts(self) -> dict[str, int]:
        """A table is ranked only if it may fill while the ranking is in use."""
        sizes, counts = self.sizes, dict.fromkeys(self.rows, 0)
        for target in self._reclaimer.mapped:
            count = int(sizes.get(target.table, 0) * _RANKED[self._lags])
            if target.mapped.table.free * target.mapped.shard[1] < 2 * count:
                counts[target.table] = count
        return counts

    def _ask(
        self, rowless: dict[str, Array], counts: dict[str, int], now: int | None, seconds: float
    ) -> _Outcome | None:
        run, transport = self._member.run, self._member.remote.transport
        evict = EvictRequest(now=now, rowless=rowless, rowless_only=True, writer=run.writer)
        rank, key = RankingRequest(counts=counts, now=now), f"{run.key(run.cursor)}/rows"
        try:
            committed = retry(lambda left: transport.call(EVICT, evict, timeout=left, key=key), seconds)
            ranking = retry(lambda left: transport.call(RANKING, rank, timeout=left), seconds)
        except LastseenError:  # the next `evict` meets it again, and deals with it
            return None
        return _Outcome(committed["round"], committed["stamp"], ranking)

    def _take(self, outcome: _Outcome | None) -> None:
        """Anything but the very next round means that others came between, and an `evict` must collect them."""
        cursor = self._member.run.cursor
        if outcome and outcome.round == cursor.round + 1:
            self._member.update(cursor=cursor._replace(round=outcome.round, stamp=outcome.stamp))
        else:
            self.steps.requested = True
        if outcome:
            self._pin(outcome.ranking)
            self.steps.ranking = {
                table: own["ids"] for table, own in outcome.ranking["tables"].items() if len(own["ids"])
            }

    def _pin(self, ranking: Ranking) -> None:
        for target in self._reclaimer.mapped:
            if own := ranking["tables"].get(target.table):
                target.mapped.table.pin(own["pinned"])

    def _install(self) -> None:
        ranking, self.steps.ranking = self.steps.ranking, {}
        for target, mark in zip(self._reclaimer.mapped, self.steps.marks, strict=False):
            if target.table in ranking:
                target.mapped.rank(ranking[target.table], mark)


def _fulfil(future: "Future[_Outcome | None]", work: Callable[[], _Outcome | None]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
