import numpy as np
import pytest
import torch

from lastseen import Tracker
from tests import needs

HOUR, DAY = 3600, 86_400


def feed(tracker, ids, times, size, table="item"):
    for at in range(0, len(ids), size):
        tracker.observe({table: torch.tensor(ids[at : at + size])}, timestamps=torch.tensor(times[at : at + size]))
        tracker.flush()


def outcome(tracker, ttl, table="item"):
    return next(point for point in tracker.advice()[table]["ttls"] if point["ttl"] == ttl)


def true_returns(ids, times, ttl):
    order = np.lexsort((times, ids))
    return int(((np.diff(ids[order]) == 0) & (np.diff(times[order]) > ttl)).sum())


def test_a_small_table_gets_the_exact_curve_even_through_evictions(url, model):
    with Tracker(model, url, ttl="1h") as tracker:
        feed(tracker, [1, 2, 1, 3], [0, 0, HOUR, 3 * HOUR], 1)
        assert tracker.evict()["item"].tolist() == [2, 1]
        feed(tracker, [1, 2], [4 * HOUR, 9 * HOUR], 1)
        advice = tracker.advice()["item"]
        assert [advice[field] for field in ("events", "distinct", "sampled", "came_back")] == [6, 3, 3, 1]
        assert outcome(tracker, 600) == {"ttl": 600, "kept": 1, "stale": 2, "returns": 3}
        assert outcome(tracker, HOUR) == {"ttl": HOUR, "kept": 1, "stale": 2, "returns": 2}
        assert outcome(tracker, 6 * HOUR) == {"ttl": 6 * HOUR, "kept": 3, "stale": 0, "returns": 1}
        assert tracker.advice().recommended == {"item": None}
        assert tracker.advice(budget=0.4).recommended == {"item": HOUR}


@pytest.mark.parametrize("pattern", [1, 2**32, 0x2545F4914F6CDD1D])
def test_a_large_table_is_estimated_within_a_few_percent(pattern):
    rng = np.random.default_rng(0)
    ids, times = rng.integers(0, 400_000, 1_500_000) * pattern, np.arange(1_500_000)
    with Tracker("m", "memory://") as tracker:
        feed(tracker, ids, times, 20_000)
        advice = tracker.advice()["item"]
        assert advice["sampled"] < advice["distinct"] / 10
        assert advice["distinct"] == pytest.approx(len(np.unique(ids)), rel=0.04)
        assert outcome(tracker, 3 * DAY)["returns"] == pytest.approx(true_returns(ids, times, 3 * DAY), rel=0.04)
        assert outcome(tracker, DAY)["kept"] == pytest.approx(len(np.unique(ids[-DAY:])), rel=0.08)


def test_a_real_log_gives_its_known_returns():
    _, movies, _, times = np.loadtxt(needs.public_log("movietweetings-100k-ratings.dat"), str, delimiter=":").T[::2]
    order = times.astype(int).argsort()
    with Tracker("m", "memory://") as tracker:
        feed(tracker, movies.astype(int)[order], times.astype(int)[order], 5000)
        assert outcome(tracker, 30 * DAY) == {"ttl": 30 * DAY, "kept": 10_506 - 6167, "stale": 6167, "returns": 5636}


def test_history_follows_the_sizes_in_a_bounded_number_of_points(service, model):
    with Tracker(model, service.url, unit="step", partitions=2) as tracker:
        for step in range(300):
            tracker.observe({"item": [step]} | ({"late": [0]} if step > 200 else {}))
            tracker.flush()
    history = service.ok("GET", f"{model}/history")
    assert 64 <= len(history["clocks"]) <= 129
    assert history["tables"]["item"]["sizes"] == history["clocks"]
    assert history["tables"]["late"]["sizes"] == [int(clock > 201) for clock in history["clocks"]]
    assert history["clocks"][-1] == 300


def test_a_stray_timestamp_does_not_make_a_short_run_look_long():
    with Tracker("m", "memory://") as tracker:
        feed(tracker, [1, 2, 3], [0, 1000 * DAY, 1000 * DAY + 60], 1)
        assert tracker.advice()["item"]["verdict"] == "too-short"
