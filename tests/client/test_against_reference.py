"""The same random operations go to the plain-dict model and to memory://, SQLite and Redis, through the SDK."""

import random

import pytest
import torch

from lastseen import Tracker
from tests.reference import Reference

EXTREMES = [0, -1, -2, -3, -(2**63), 2**63 - 1, 2**53, 2**53 + 1]
TICK = 8  # also the half life, so that scores are exact and their ties are real
POLICIES = {
    "ttl": [0, TICK, 3 * TICK],
    "capacity": [3, 6, 12],
    "order": ["lru", "lfu", "score"],
    "evict_share": [0.1, 0.29, 0.5],
    "min_keep": [1, 3],
    "admit_after": [1, 2, 4],
    "admit_score": [1.5, 3.0],
    "min_score": [0.25, 1.0],
    "half_life": [TICK],
    "show_weight": [0.5, 2.0],
    "click_weight": [4.0],
}


def draw_settings(rng, fields):
    def policy(chance):
        return {field: rng.choice(POLICIES[field]) for field in fields if rng.random() < chance}

    tables = {
        "shared": {"features": ["a", "b"], **policy(0.2)},
        "c": policy(0.2) | {"ttl": rng.choice([None, 2 * TICK])},
    }
    return policy(0.4) | {"age_buckets": [0, TICK, 4 * TICK], "right": rng.random() < 0.5, "tables": tables}


def listed(result):
    return {
        table: list(zip(ids.tolist(), result.causes[table], strict=True)) for table, ids in result.items() if len(ids)
    }


def play(tracker, rng, fields, steps):
    settings = draw_settings(rng, fields)
    reference, time = Reference(**settings), 0
    tracker.configure(**settings)
    pool = EXTREMES + list(range(1, 25))
    for _ in range(steps):
        action, table, ids = rng.random(), rng.choice(["shared", "c", "d"]), rng.sample(pool, 3)
        if action < 0.55 or reference.clock is None:
            time += TICK * (rng.random() < 0.4)
            samples = rng.randrange(12)
            times = [time - TICK * rng.randrange(3) for _ in range(samples)]
            clicks = [rng.randrange(2) for _ in range(samples)]
            features = {key: rng.choices(pool, k=samples) for key in rng.sample("abcd", rng.randrange(1, 5))}
            tensors = {key: torch.tensor(values, dtype=torch.int64) for key, values in features.items()}
            tracker.observe(tensors, sample_timestamps=torch.tensor(times).long(), clicks=torch.tensor(clicks))
            reference.observe([(k, *one) for k, v in features.items() for one in zip(v, times, clicks, strict=True)])
            if any(reference.get(name, "admit_score") for name in ("shared", "c", "d")):
                tracker.flush()  # admission by score is tested after each request, so merging may delay it
        elif action < 0.7:
            now = reference.clock + TICK * rng.randrange(-1, 3)
            assert listed(tracker.candidates(now=now)) == reference.candidates(now)
            first = {name: going[:2] for name, going in reference.candidates(now).items()}
            assert listed(tracker.candidates(now=now, limit=2)) == first
            evicted = tracker.evict(now)
            admitted = {name: ids.tolist() for name, ids in evicted.admitted.items() if len(ids)}
            assert (listed(evicted), admitted) == reference.evict(now)
        elif action < 0.8:
            assert {name: counts for name, counts in tracker.ages().items() if any(counts)} == reference.ages()
        elif action < 0.85:
            tracker.seed(table, ids)
            reference.seed(table, ids, reference.clock)
        elif action < 0.9:
            tracker.pin(table, ids[:1])
            reference.pins.setdefault(table, set()).add(ids[0])
        elif action < 0.95 and "admit_score" not in fields:
            settings = draw_settings(rng, fields)
            unsaid = dict.fromkeys(POLICIES) if action < 0.92 else {}
            shared = {field: value for field, value in settings.items() if field != "tables"}
            tracker.configure(**unsaid | shared)
            settings = reference.settings | unsaid | shared
            reference.configure(**settings)
        found, expected = tracker.lookup(table, pool) if action > 0.4 else None, reference.lookup(table, pool)
        if found:
            assert [t if f else None for t, f in zip(found.last_seen.tolist(), found.found, strict=True)] == expected[
                "last_seen"
            ]
            assert (found.count.tolist(), found.admitted.tolist()) == (expected["count"], expected["admitted"])
            if found.score is not None:
                rows = [reference.tables.get(table, {}).get(id_) for id_ in pool]
                scores = [reference.score(table, row, reference.clock) if row else 0 for row in rows]
                assert found.score.tolist() == pytest.approx(scores, rel=1e-12)


@pytest.mark.parametrize("seed", range(60))
def test_every_policy_matches_the_reference_in_process(seed):
    fields = [
        field
        for field in POLICIES
        if seed % 2 or field not in ("admit_score", "half_life", "show_weight", "click_weight")
    ]
    with Tracker("m", "memory://") as tracker:
        play(tracker, random.Random(seed), fields, 60)


@pytest.mark.parametrize("seed", range(4))
def test_every_policy_matches_the_reference_through_a_store(either_service, model, seed):
    with Tracker(model, either_service.url) as tracker:
        play(tracker, random.Random(100 + seed), list(POLICIES) if seed % 2 else ["ttl", "capacity", "order"], 60)


@pytest.mark.parametrize("seed", range(2))
def test_partitions_give_the_results_of_one(url, model, seed):
    with Tracker(model, url, partitions=3) as tracker:
        play(tracker, random.Random(200 + seed), ["ttl", "admit_after", "min_score"], 60)
