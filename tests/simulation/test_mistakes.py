"""Seeded schedules of mistakes around a real trainer. The oracle is the true time at which each id was last seen."""

import logging
import os
import random
from collections import Counter
from unittest import mock

import pytest
import torch

from lastseen import DynamicEmbedding, Held, Tracker
from lastseen_core.api import guards
from lastseen_core.policy import clock
from lastseen_core.protocol.models import CLOCK, ClockRequest
from tests.simulation.training import LocalService

SCHEDULES = int(os.environ.get("LASTSEEN_TEST_MISTAKES", 6))
TTL, STEP, START, TABLES = 86_400, 2160, 1_500_000_000, ("user", "item")


class Schedule:
    """Mistakes come one at a time, among restarts of the worker and loads of the run's own checkpoint."""

    def __init__(self, seed):
        self.random, self.seen, self.service = random.Random(seed), Counter(), LocalService("m")
        self.generator, self.now, self.stalled_until = torch.Generator().manual_seed(seed), START, 0
        self.truth = {table: torch.zeros(20_000, dtype=torch.int64) for table in TABLES}
        self.model = {table: DynamicEmbedding(20_100, 1) for table in TABLES}
        with mock.patch("lastseen._tracking.tracker.connect", lambda *_: self.service):
            self.tracker = Tracker("m", ttl=TTL, partitions=self.random.choice([1, 3]))
        self.tracker.attach(self.model)

    def check(self):
        moves = [self.stray, self.typo, self.wrong_now, self.pull_clock, self.stall, self.service.restart, self.resume]
        with self.tracker:
            for step in range(260):
                self.train()
                if 50 <= step < 150 and step % 10 == 0:
                    (move := self.random.choice(moves))()
                    self.seen[move.__name__] += 1
                if step % 5 == 0:
                    self.evict()
            self.evict()
            for table, module in self.model.items():
                true = self.truth[table][module.ids()[module.ids() >= 0]]
                assert (true >= self.now - TTL).all(), "stale ids stay long after the last mistake"
        return self.seen

    def train(self):
        self.now += STEP
        fed = TABLES[: 1 if self.now < self.stalled_until else 2]
        ids = {table: torch.randint(20_000, (200,), generator=self.generator) for table in fed}
        self.tracker.observe(ids, timestamps=self.now)
        for table, some in ids.items():
            self.model[table](some)
            self.truth[table][some] = self.now

    def evict(self, **options):
        before = {table: len(module.ids()) for table, module in self.model.items()}
        for table, ids in self.tracker.evict(**options).items():
            assert (self.truth[table][ids[ids >= 0]] < self.now - 0.95 * TTL).all(), "a live id was lost"
            assert self.now >= self.stalled_until or 2 * len(ids) < before[table], "a stalled table was emptied"

    def stray(self):
        ahead = torch.tensor([int(TTL * 10 ** self.random.uniform(-2, 2.5)) for _ in range(3)])
        self.tracker.observe({"item": -1 - torch.arange(3)}, timestamps=self.now + ahead)

    def typo(self):
        self.tracker.configure(ttl=self.random.choice([30, "30m"]))
        self.evict()
        self.tracker.configure(ttl=TTL)

    def wrong_now(self):
        if self.now > self.stalled_until + 2 * TTL:
            self.evict(now=self.now + self.random.randrange(TTL, 30 * TTL))

    def pull_clock(self):
        self.tracker.flush()
        with pytest.raises(Held):
            self.service.call(CLOCK, ClockRequest(now=self.random.choice([0, START])))

    def stall(self):
        if not self.stalled_until:
            self.stalled_until = self.now + int(TTL * self.random.uniform(1, 1.4))

    def resume(self):
        self.tracker.load_state_dict(self.tracker.state_dict())


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "lastseen")


def test_no_mistake_costs_a_live_id_or_keeps_a_stale_one():
    assert len(sum((Schedule(seed).check() for seed in range(SCHEDULES)), Counter())) == 7


@pytest.mark.parametrize("seed", [8, 43, 62])
def test_strays_that_fall_due_in_a_stall_are_not_taken_for_traffic(seed):
    assert Schedule(seed).check().keys() >= {"stray", "stall"}


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [(clock, "witnessed", lambda cells, *_: int(cells.max())), (guards, "_check_loss", lambda *_: None)],
    ids=["every timestamp is believed", "no change is held"],
)
def test_the_simulation_catches_a_planted_fault(module, name, fault, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(AssertionError, match="a live id was lost"):
        for seed in range(20):
            Schedule(seed).check()
