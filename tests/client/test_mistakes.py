"""No single mistake empties a table, and on clean data the guards change nothing."""

import json
import random

import numpy as np
import pytest
import torch

from lastseen import Held, InvalidInput, Tracker
from tests import needs
from tests.client.training import known, listed, see
from tests.processes import run, wait_until

HOUR, DAY, START, IDS = 3600, 86_400, 1_600_000_000, 20_000


def fill(tracker, ttl, table="item", ids=IDS, batches=40):
    """Each id once, evenly over just under one TTL, oldest first. Returns the time of the last."""
    times = START + torch.arange(ids) * (ttl - 1) // ids
    for some in torch.arange(ids).chunk(batches):
        see(tracker, some.tolist(), times[some], table)
    return int(times[-1])


def assert_only_the_oldest_few_went(evicted, ids=IDS):
    for going in evicted.values():
        assert len(going) <= ids // 20 and sorted(going.tolist()) == list(range(len(going)))


@pytest.mark.parametrize(
    ("ttl", "strays"),
    [
        (DAY, [23 * HOUR]),
        (DAY, [HOUR]),
        (30 * DAY, [16 * DAY, 31 * DAY]),
        (30 * DAY, [300 * DAY, 316 * DAY, 332 * DAY]),
        (30 * DAY, [DAY * day for day in range(1, 100)]),
        (30 * DAY, [15 * DAY] * 190),
        (30 * DAY, [30 * DAY * n // 190 for n in range(190)]),
    ],
    ids=["one", "a near one", "two", "three far", "a staircase", "a burst", "a thin stream"],
)
@pytest.mark.parametrize("partitions", [1, 3])
def test_strays_move_nothing_and_hold_nothing_up(url, model, ttl, strays, partitions):
    with Tracker(model, url, ttl=ttl, partitions=partitions) as tracker:
        now = fill(tracker, ttl)
        see(tracker, [-1], START - 10 * ttl)
        for number, ahead in enumerate(strays[:3]):
            see(tracker, [IDS + number], now + ahead)
        see(tracker, range(2 * IDS, 2 * IDS + len(strays)), now + torch.tensor(strays))
        assert tracker.ages().now == tracker.advice().now == tracker.describe()["now"] <= now + ttl // 20
        for evicted in tracker.candidates(), tracker.evict():
            assert evicted["item"][0] == -1
            assert_only_the_oldest_few_went({"item": evicted["item"][1:]})
            assert strays == [HOUR] or "ignored as strays" in evicted.notices[0]


def test_many_small_tables_are_guarded_together(url, model):
    with Tracker(model, url, ttl="30d") as tracker:
        tracker.observe({f"t{table}": torch.arange(900) for table in range(100)}, timestamps=START)
        see(tracker, [1], START + 400 * DAY, "t0")
        assert listed(tracker.evict()) == {}


@pytest.mark.parametrize(
    ("share", "ahead"), [(1 / 500, 8 * HOUR), (0.009, 400 * DAY), (0.009, None)], ids=["fast", "far", "anywhere"]
)
@pytest.mark.parametrize("epochs", [1, 2])
def test_strays_that_never_end_change_no_round(share, ahead, epochs):
    """The strays have ids of their own, so every round must take just what it takes without them."""
    rng, ttl = np.random.default_rng(0), 6 * HOUR
    with Tracker("clean", "memory://", ttl=ttl) as clean, Tracker("dirty", "memory://", ttl=ttl) as dirty:
        for step in [*range(600)] * epochs:
            ids, times = rng.integers(0, 30_000, 500), START + 360 * step + rng.integers(0, 360, 500)
            count = int(500 * share)
            strays = times[:count] + (ahead or rng.integers(HOUR, 100 * DAY, count))
            clean.observe({"item": ids}, timestamps=times)
            dirty.observe({"item": np.append(ids, [-1] * count)}, timestamps=np.append(times, strays))
            if step % 10 == 9:
                assert listed(dirty.evict()) == listed(clean.evict()), step
        assert clean.describe()["sizes"]["item"] > 15_000


def test_a_callers_now_is_held_if_it_would_cost_over_half(url, model, caplog):
    with Tracker(model, url, ttl="30d") as tracker:
        now = fill(tracker, 30 * DAY)
        held = tracker.evict(now + 29 * DAY)
        assert (listed(held), held.round) == ({}, 0) and held.reason in caplog.text
        assert "would lose 19,333 of its 20,000 ids, where 0 would have gone anyway" in held.reason
        with pytest.raises(Held):
            tracker.candidates(now=now + 29 * DAY)
        assert tracker.evict(now + 3 * DAY).total["item"] == 1999
        assert tracker.evict(now + 29 * DAY, force=True).total["item"] == 17_334


@pytest.mark.parametrize(
    "typo", [{"ttl": 30}, {"ttl": "30m"}, {"capacity": 200}, {"evict_share": 0.9}, {"min_score": 5}]
)
def test_a_changed_setting_is_held_until_it_is_undone_or_forced(url, model, typo):
    with Tracker(model, url, ttl="30d", partitions=2) as tracker:
        now = fill(tracker, 30 * DAY)
        tracker.configure(**typo)
        for day in range(1, 70):  # stale ids pile up meanwhile, and must not let it pass
            see(tracker, range(IDS + 300 * day, IDS + 300 * (day + 1)), now + day * DAY - 144 * torch.arange(300))
            if day % 23 == 0:
                assert "settings as changed" in tracker.evict().reason
        tracker.configure(**dict.fromkeys(typo) | {"ttl": "30d"})
        assert tracker.evict().reason is None and tracker.describe()["sizes"]["item"] > 8000
        tracker.configure(**typo)
        assert tracker.evict().reason and tracker.evict(force=True).total["item"] > 7000
        assert tracker.evict().reason is None


def test_a_typo_in_a_resumed_job_is_held_too():
    with Tracker("m", "memory://", ttl="30d") as tracker:
        fill(tracker, 30 * DAY)
        saved = tracker.state_dict()
    for _ in range(2):
        with Tracker("m", "memory://", ttl="30m") as tracker:
            tracker.load_state_dict(saved)
            assert "settings as changed" in tracker.evict().reason
            saved = tracker.state_dict()


def test_a_moderate_change_is_not_held(url, model):
    with Tracker(model, url, ttl="30d") as tracker:
        fill(tracker, 30 * DAY)
        tracker.configure(ttl="20d")
        assert abs(tracker.evict().total["item"] - IDS / 3) < 2


def test_a_clock_pulled_far_back_is_held(service, model):
    with Tracker(model, service.url, ttl="30d", partitions=2) as tracker:
        now = fill(tracker, 30 * DAY)
        tracker.flush()
        refused = service.request("POST", f"{model}/clock", {"now": 0})
        assert refused.status == 409 and "20,000 of the 20,000 ids" in refused.json()["detail"]
        assert known(tracker, [IDS - 1]) == {IDS - 1: (now, 1)}
        assert service.ok("POST", f"{model}/clock", {"now": 0, "force": True})["clock"] == 0


@pytest.mark.parametrize("hours", [3, 20, 26, 80])
@pytest.mark.parametrize("policy", [{"ttl": "1d"}, {"half_life": "1d", "min_score": 0.5}], ids=["ttl", "score"])
def test_a_stalled_table_stops_ageing_and_its_ids_get_one_ttl_to_return(url, model, hours, policy, caplog):
    with Tracker(model, url, **policy) as tracker:
        now = fill(tracker, DAY, ids=4000)
        lost, others = 0, 0
        for hour in range(1, hours + 26):
            batch = {"user": 500 * hour + torch.arange(500)} | (
                {"item": torch.arange(3990, 4000)} if hour > hours else {}
            )
            tracker.observe(batch, timestamps=now + hour * HOUR)
            evicted = tracker.evict()
            lost, others = lost + evicted.total["item"], others + evicted.total["user"]
            assert lost <= 200 or hour > hours + 24
        assert (lost, others) == (3990, 500 * hours)
    assert caplog.text.count("'item' has had no traffic") == caplog.text.count("to show up again") == 1


def test_a_retired_table_stays_until_it_is_forced_out(url, model):
    with Tracker(model, url, ttl="1d") as tracker:
        now = fill(tracker, DAY, "old", ids=2000)
        see(tracker, [-1], START - DAY, "old")
        see(tracker, range(100), now + 9 * DAY)
        assert listed(tracker.evict()) == {"old": [-1]}
        assert [(notice["kind"], notice["table"]) for notice in tracker.describe()["notices"]] == [("idle", "old")]
        assert tracker.evict(force=True).total["old"] == 2000


def test_after_a_pause_of_the_whole_model_ids_get_one_ttl_to_return(url, model):
    with Tracker(model, url, ttl=50) as tracker:
        see(tracker, range(2000), 100)
        for time in range(1000, 1050, 10):
            see(tracker, range(100), time)
            assert listed(tracker.evict()) == {}
        see(tracker, range(100), 1050)
        assert listed(tracker.evict()) == {"item": list(range(100, 2000))}


def clean_times(kind, rng):
    """About sixty days, in order."""
    if kind == "daily":
        return np.arange(60).repeat(500) * DAY
    times = np.sort(rng.integers(0, 60 * DAY, 60_000))
    if kind == "nights":
        return times[rng.random(len(times)) < 0.55 + 0.45 * np.sin(2 * np.pi * times / DAY)]
    return times[times // DAY % 7 < 5] if kind == "weekdays" else times


@pytest.mark.parametrize("kind", ["steady", "daily", "nights", "weekdays"])
@pytest.mark.parametrize(("days", "batch"), [(3, 64), (7, 1000), (14, 7), (30, 4096)])
def test_on_clean_data_every_round_takes_just_the_stale(kind, days, batch):
    rng, last_seen = np.random.default_rng(days), np.full(40_000, -1)
    if kind == "weekdays" and days < 14:
        days = 14  # within a shorter TTL a weekend has no like, and is a silence
    times = clean_times(kind, rng)
    ids = rng.integers(0, len(last_seen), len(times))
    with Tracker("m", "memory://", ttl=days * DAY) as tracker:
        for number, at in enumerate(range(0, len(times), batch), 1):
            tracker.observe({"item": ids[at : at + batch]}, timestamps=START + times[at : at + batch])
            np.maximum.at(last_seen, ids[at : at + batch], times[at : at + batch])
            if number % max(500 // batch, 1) == 0:
                evicted, seen = tracker.evict(), times[: at + batch]
                now = evicted.now - START
                stale = np.flatnonzero((last_seen >= 0) & (last_seen < now - days * DAY))
                assert sorted(evicted["item"].tolist()) == stale.tolist(), at
                last_seen[stale] = -1
                # Just after a jump, the first few sightings cannot yet be told from strays.
                after_a_jump = (
                    kind in ("daily", "weekdays") and (seen > now).sum() < (seen > now - 2.2 * days * DAY).sum() / 45
                )
                assert now == seen[-1] or after_a_jump, at


@pytest.mark.parametrize("days", [1, 7, 30, 90])
@pytest.mark.parametrize("order", ["as in the file", "by time", "shuffled"])
def test_a_public_log_keeps_its_figures(days, order):
    log = np.loadtxt(needs.public_log("movietweetings-100k-ratings.dat"), np.int64, delimiter=":", usecols=(0, 2, 6))
    if order != "as in the file":
        log = log[log[:, 2].argsort() if order == "by time" else np.random.default_rng(0).permutation(len(log))]
    with Tracker("m", "memory://", ttl=days * DAY) as tracker:
        for some in np.array_split(log, 25):
            tracker.observe({"user": some[:, 0], "movie": some[:, 1]}, sample_timestamps=some[:, 2])
        found, now = tracker.candidates(), log[:, 2].max()
    live = log[log[:, 2] >= now - days * DAY]
    assert (found.now, found.notices) == (now, [])
    assert found.total == {"user": 16_554 - len(set(live[:, 0])), "movie": 10_506 - len(set(live[:, 1]))}


def test_advise_is_not_moved_by_a_stray(tmp_path):
    rng = random.Random(0)
    lines = ["time,id", *(f"{START + 600 * n},{rng.randrange(3000)}" for n in range(10_000))]
    answers = []
    for more in [], [f"{START + 400 * DAY},{lines[-1].split(',')[1]}"]:
        (path := tmp_path / "log.csv").write_text("\n".join(lines + more))
        done = run("advise", path, "--time", "time", "--id", "id", "--ttl", "7d", "--json")
        advice = json.loads(done.stdout)
        answers.append((advice["now"], advice["tables"]["id"]["span"], advice["tables"]["id"]["ttls"]))
    assert answers[0] == answers[1]


def test_strays_idle_tables_and_held_changes_reach_the_servers_log_and_metrics(service, model):
    with Tracker(model, service.url, ttl="1d") as tracker:
        now = fill(tracker, DAY, "idle", 2000)
        for hour in range(30):
            see(tracker, range(2000), now + hour * HOUR)
        see(tracker, [1], now + 100 * DAY)
        tracker.evict()
        tracker.evict(now + 99 * DAY)
    for words in "are ignored as strays", "'idle' has had no traffic", "evict once with force":
        assert any(model in line and words in line for line in service.log.splitlines())
    lines = [f'lastseen_{name}{{model="{model}",partition="0"}} 1.0' for name in ("strays", "idle_tables")]
    wait_until(lambda: all(line in service.request("GET", "/metrics").data.decode() for line in lines))


@pytest.mark.parametrize("late", [20 * DAY, 29 * DAY, START])
def test_a_round_in_the_past_does_not_let_a_typo_pass(late):
    with Tracker("m", "memory://", ttl="30d") as tracker:
        now = fill(tracker, 30 * DAY)
        tracker.configure(ttl="30m")
        for time in now - late, now:
            see(tracker, range(100), time)
            assert "settings as changed" in tracker.evict().reason


@pytest.mark.parametrize("padding", [0, -1])
def test_a_feature_that_yields_only_padding_has_stalled(padding):
    with Tracker("m", "memory://", ttl="1d") as tracker:
        ids = torch.arange(1, 3001)
        for hour in range(50):
            tracker.observe(
                {"user": ids, "item": ids if hour < 20 else ids * 0 + padding}, timestamps=START + hour * HOUR
            )
            assert listed(evicted := tracker.evict()) == {}
        assert "'item' has had no traffic" in evicted.notices[0]


def test_a_ttl_that_does_not_fit_the_stored_unit_says_where_that_came_from(service, model):
    Tracker(model, service.url, unit="step").close()
    assert service.ok("GET", f"{model}/losses") == {"tables": {}}
    with pytest.raises(InvalidInput, match=r'whole number of steps.*exists already, with unit="step"'):
        Tracker(model, service.url, ttl="7d")


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_batches_that_each_span_many_ttls_hold_no_strays(seed):
    times = START + np.random.default_rng(seed).integers(0, 90 * DAY, (60, 5000))
    with Tracker("m", "memory://", ttl=DAY) as tracker:
        for own in times:
            tracker.observe({"item": np.arange(5000)}, timestamps=own)
            tracker.flush()
        assert tracker.candidates().now == times.max()
