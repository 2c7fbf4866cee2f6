"""The state of one partition of a model."""

import numpy as np

from lastseen_core.batch import spans
from lastseen_core.columns import Array
from lastseen_core.errors import Damaged, HistoryLost
from lastseen_core.index import Kernels
from lastseen_core.policy.clock import GUARDED_SIZE
from lastseen_core.protocol.checkpoints import Restored
from lastseen_core.protocol.listing import Listing
from lastseen_core.protocol.notices import Timing
from lastseen_core.protocol.rounds import ListCandidates, PartitionRound
from lastseen_core.settings import Settings
from lastseen_core.state import views
from lastseen_core.state.producers import Producers
from lastseen_core.state.rounds import Archive, Rounds, Summary
from lastseen_core.state.staging import Staging
from lastseen_core.state.tables import Tables
from lastseen_core.state.traffic import RecentTraffic
from lastseen_core.state.writers import Writers
from lastseen_core.stats.history import History
from lastseen_core.stats.recommend import default_ttls
from lastseen_core.stats.returns import Returns
from lastseen_core.units import INT64_MIN
from lastseen_core.wire import Document


class Model:
    """All that a partition knows. Only `machine.apply` changes it."""

    def __init__(self, kernels: Kernels, archive: Archive, *, seed: int, partition: int = 0) -> None:
        self.partition = partition
        self.revision = 0
        self.settings = Settings.parse({})
        self.tables = Tables(kernels, seed, partition)
        self.producers = Producers()
        self.writers = Writers()
        self.staging = Staging()
        self.restored: dict[str, Restored] = {}
        """The answers to the latest restores, by name, for a request that is sent again."""
        self.rounds = Rounds()
        self.clock: int | None = None
        self.traffic = RecentTraffic(self.settings)
        self.unchanged: Settings | None = None
        """The settings of the last round, if they have changed since."""
        self.history = History()
        self.returns = Returns([], seed)
        self._seed = seed
        self._spans = [spans.NO_SPANS]
        self.archive = archive

    @property
    def spans(self) -> Array:
        self._spans = [spans.union(self._spans)]
        return self._spans[0]

    def configure(self, revision: int, settings: Settings) -> None:
        self.tables.configure(settings)
        self.traffic.configure(settings)
        if self.clock is not None:
            self.judge_against(self.unchanged or self.settings, settings)
        if not self.revision:
            self.returns = Returns(default_ttls(settings.unit), self._seed)
        self.revision, self.settings = revision, settings

    def judge_against(self, before: Settings, settings: Settings) -> None:
        self.unchanged = None if before.has_the_policies_of(settings) else before

    @property
    def now(self) -> int | None:
        """The default time, as far as one partition can tell. Rounds use the exact one, from `api.guards`."""
        guarded = len(self.tables) * self.settings.partitions > GUARDED_SIZE
        return self.traffic.now if guarded and self.traffic.now is not None else self.clock

    def timing(self, now: int | None = None, ttl: int | None = None) -> Timing:
        """The silences are those at `now`, if that is earlier than the witnessed time."""
        sizes, witnessed, names = self.tables.sizes(), self.traffic.now, list(self.tables.numbers)
        retentions = {
            number: retention
            for number, (size, policy) in enumerate(zip(sizes.values(), self.tables.policies.each, strict=True))
            if size * self.settings.partitions > GUARDED_SIZE  # of a large table, at least one partition has this many
            and (retention := policy.retention if ttl is None else ttl) is not None
        }
        found = (
            {}
            if witnessed is None
            else self.traffic.silences(retentions, witnessed if now is None else min(now, witnessed))
        )
        silences = {names[number]: (start, end) for number, (start, end) in found.items()}
        return {
            "clock": self.clock,
            "witnessed": witnessed,
            "strays": self.traffic.strays,
            "sizes": sizes,
            "silences": silences,
        }

    def accept(self, covered: Array) -> None:
        """Move the clock on. Ids seeded before there was a clock are taken as seen when it starts."""
        if not len(covered):
            return
        newest = int(covered[-1, 1])
        if self.clock is None:
            self.tables.clamp(low=newest)
        self.clock = newest if self.clock is None else max(self.clock, newest)
        self._spans.append(covered.copy())  # a view would keep its whole body
        if len(self._spans) > 256:
            _ = self.spans

    def record_write(self, writer: str | None) -> None:
        self.writers.record(writer)
        self.staging.expire(self.writers.writes)

    def empty(self, first_tables: list[str]) -> None:
        """Forget every id and the clock. Settings, pins, rounds and tables stay, with these numbered first."""
        self.tables.empty(first_tables)
        self.clock, self._spans = None, [spans.NO_SPANS]
        self.traffic, self.unchanged = RecentTraffic(self.settings), None
        self.history, self.returns = History(), Returns(self.returns.ttls.tolist(), self._seed)

    def pull_clock_back(self, now: int) -> None:
        if self.clock is not None and now < self.clock:
            self.tables.clamp(high=now)
            self.returns.clamp(now)
            self.traffic.clamp(now)
            self.history.forget_after(now)
            earlier = self.spans[self.spans[:, 0] <= now]
            self.clock, self._spans = now, [np.minimum(earlier, now), np.array([[now, now]])]

    def times(self, now: int | None, stopped: dict[str, int] | None) -> list[int]:
        """Each table's time."""
        return [(stopped or {}).get(name, now or 0) for name in self.tables.numbers]

    def candidates(
        self, question: ListCandidates, cutoff: int | None = None, rowless: Listing | None = None
    ) -> views.RecordSet:
        """`cutoff` replaces every table's TTL test with `last_seen < cutoff`."""
        now = self.clock if question.now is None or self.clock is None else question.now
        times = self.times(now, question.stopped)
        policies = (
            self.tables.policies_under(self.unchanged)
            if question.unchanged and self.unchanged
            else self.tables.policies
        )
        ttls = [policy.ttl if question.ttl is None else question.ttl for policy in policies.each]
        cutoffs = [INT64_MIN if ttl is None else time - ttl for time, ttl in zip(times, ttls, strict=True)]
        wanted = [now is not None and question.table in (None, name) for name in self.tables.numbers]
        return views.candidates(
            self.tables, policies, times, cutoffs if cutoff is None else [cutoff] * len(times), wanted, rowless
        )

    def stored_round(self, summary: Summary) -> PartitionRound:
        if summary.round < self.rounds.first_kept:
            raise HistoryLost(f"that Idempotency-Key committed round {summary.round}, which is no longer kept")
        if (ids := self.archive.fetch(summary.round)) is None:
            raise Damaged(f"round {summary.round} is missing from the store")
        return summary.with_ids(ids)

    def figures(self) -> Document:
        """For the metrics."""
        totals: Document = {"evicted": self.rounds.evicted, "sizes": self.tables.sizes(), "ttls": self.returns.ttls}
        timing = self.timing()
        guarded = len(self.tables) * self.settings.partitions > GUARDED_SIZE
        totals |= {"strays": timing["strays"] * guarded, "idle_tables": len(timing["silences"])}
        return (
            totals | self.returns.tallies(len(self.tables.numbers)) | {"clock": self.clock, "round": self.rounds.latest}
        )
