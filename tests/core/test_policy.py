"""Selection on tables large enough that it samples, held to the plain-dict model."""

import random

import pytest
import torch

from lastseen import Tracker
from lastseen_core.index import base
from lastseen_core.policy import selection as policy
from lastseen_core.policy.ranking import lowest, lowest_by_sorting, under, under_by_tensors
from tests.client.test_against_reference import listed
from tests.reference import Reference

CHOICES = {
    "ttl": [8, 24],
    "capacity": [50, 900, 1400],
    "order": ["lru", "lfu", "score"],
    "evict_share": [0.01, 0.3],
    "min_keep": [40],
    "admit_after": [2],
    "min_score": [0.01],
    "half_life": [1],
}


@pytest.mark.parametrize("seed", range(40))
def test_a_sampled_bar_never_changes_the_result(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(policy, "_SAMPLE", rng.choice([4, 300, 1 << 15]))
    monkeypatch.setattr(base, "_SCAN_ROWS", 700)
    own = {name: {f: rng.choice(values) for f, values in CHOICES.items() if rng.random() < 0.45} for name in "abc"}
    reference = Reference(tables=own)
    with Tracker("m", "memory://", tables=own) as tracker:
        reference.pins["a"] = set(range(0, 2000, 50))
        tracker.pin("a", sorted(reference.pins["a"]))
        for time in range(60):
            features = {name: [rng.randrange(2000) for _ in range(80)] for name in own}
            tracker.observe(features, timestamps=time)
            reference.observe([(name, id_, time) for name, ids in features.items() for id_ in ids])
            if time in (39, 59):
                assert listed(tracker.evict()) == reference.evict()[0]


def test_the_share_is_taken_of_what_the_ttl_leaves():
    with Tracker("m", "memory://", ttl=8999, evict_share=0.01) as tracker:
        tracker.observe({"item": torch.arange(10_000)}, timestamps=torch.arange(10_000))
        evicted = tracker.evict()
    assert evicted["item"].tolist() == list(range(1090))
    assert evicted.causes["item"] == ["ttl"] * 1000 + ["evict_share"] * 90


@pytest.mark.parametrize("seed", range(40))
def test_selection_and_ordering_agree_with_a_full_sort(seed):
    rng = random.Random(seed)
    size, spans = rng.choice([0, 1, 50, 600, 6000]), rng.choices([1, 3, 40, 2**20, 2**45, 2**63], k=2)
    ids = [-(2**63), 2**63 - 1, *(rng.choice([0, 2**62, -(2**62)]) + at for at in range(size))][:size]
    rows = [
        (rng.randrange(5), *(rng.randrange(-span, span) >> rng.choice([0, 0, 30]) for span in spans), i) for i in ids
    ]
    groups, *keys = torch.tensor(rows, dtype=torch.int64).view(-1, 4).T
    quotas = torch.tensor([0, 1, size // 10, size // 5, size])
    expected = [row for group, quota in enumerate(quotas) for row in sorted(r for r in rows if r[0] == group)[:quota]]
    assert sorted(rows[place] for place in lowest(groups, quotas, keys).tolist()) == expected
    for places in lowest(groups, quotas, keys, in_order=True), lowest_by_sorting(groups, quotas, keys):
        assert [rows[place] for place in places.tolist()] == expected


def test_thresholds_pass_the_same_records_on_either_device():
    chance = torch.Generator().manual_seed(0)
    records, thresholds = torch.randint(4, (500, 3), generator=chance), torch.randint(4, (4, 2, 2), generator=chance)
    priorities = torch.randint(4, (500,), generator=chance)
    for admitted in None, records[:, 0] > 1:
        given = records, priorities, admitted, thresholds
        assert torch.equal(passed := under(*given), under_by_tensors(*given)) and 0 < passed.sum() < 500


def test_a_score_survives_years_of_timestamps_in_any_order():
    year = 365 * 86_400 * 10**9
    with Tracker("m", "memory://", unit="ns", half_life="1m", min_score=0.5) as tracker:
        for time in 50 * year, -200 * year, 50 * year - 60 * 10**9, 0:
            tracker.observe({"item": [7]}, timestamps=time)
            tracker.flush()
        tracker.observe({"item": [8]}, timestamps=-290 * year)
        assert tracker.lookup("item", [7, 8]).score.tolist() == pytest.approx([1.5, 0], rel=1e-12, abs=0)
        assert tracker.evict(50 * year)["item"].tolist() == [8]


def test_only_a_table_with_a_score_pays_for_one():
    with Tracker("m", "memory://", tables={"scored": {"half_life": 10}}) as tracker:
        tracker.observe({"scored": [1], "plain": [1, 2]}, timestamps=0)
        assert tracker.lookup("plain", [1]).score is None
        ((model, _),) = tracker._remote.transport._engine._host._partitions
        assert [tuple(index.records.shape) for index in model.tables.indexes] == [(2, 3), (1, 4)]
