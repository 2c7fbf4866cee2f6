"""lastseen beside its peers on the standard workload.

The contestants take turns on the same batches, run after run, and each figure is the median of the runs. All of them
keep running throughout, so each meets the same machine.
"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict

import numpy as np

from benchmarks import harness
from benchmarks.harness import duration, features, feed, rate, seconds
from benchmarks.peers import CppMaps, SortedSets
from benchmarks.workload import START, Workload
from lastseen import Tracker
from tests.processes import RedisServer

MAP, ABSL, ZSET = "`std::unordered_map`", "`absl::flat_hash_map`", "Redis sorted sets"
MEMORY, REDIS, SQLITE = "`memory://`", "Service on Redis", "Service on SQLite"
TTL = 365 * 86_400
_ZSET_BATCHES = 20  # it is too slow for more


class Results:
    def __init__(self):
        self._runs = defaultdict(list)

    def add(self, measure, contestant, value):
        self._runs[measure, contestant].append(value)

    def __getitem__(self, key):
        return statistics.median(self._runs[key])

    def spread(self, key, show):
        return f"{show(self[key])} ({show(min(self._runs[key]))} to {show(max(self._runs[key]))})"


def ids_in(batches):
    return sum(ids.size for ids, _ in batches)


def later(workload, batches):
    """Move the batches on in time, in place, so that another run is not a replay."""
    shift = 60 * (workload.minute + 1) - (int(batches[0][1].min()) - START) // 60 * 60
    for _, times in batches:
        times += shift
    workload.minute += len(batches)


def from_empty(workload, fill, results, runs):
    ours = features(workload, fill)
    for _ in range(runs):
        with CppMaps(workload, absl=True) as maps:
            results.add("new", ABSL, workload.size / seconds(maps.ingest, fill))
        with Tracker("bench", "memory://", ttl=TTL) as tracker:
            results.add("new", MEMORY, workload.size / seconds(feed, tracker, ours))


def ingest(workload, law, batches, peers, trackers, results, runs):
    ours = features(workload, batches)
    for _ in range(runs):
        later(workload, batches)
        for name, peer in peers.items():
            some = batches[:_ZSET_BATCHES] if name == ZSET else batches
            results.add(law, name, ids_in(some) / seconds(peer.ingest, some))
        for name, tracker in trackers.items():
            results.add(law, name, ids_in(batches) / seconds(feed, tracker, ours))
            time.sleep(2)  # a snapshot that is still being written must not slow the next contestant


def training_thread(workload, batches, tracker, results):
    """A training step takes time, so the sender has caught up before each call."""
    for batch in features(workload, batches):
        results.add("observe", REDIS, seconds(tracker.observe, batch))
        time.sleep(0.02)


def scans(workload, maps, trackers, results, runs):
    """Each run finds, then removes, the oldest 1% of a model in which every id was seen once."""
    fill = workload.fill()
    maps.ingest(fill)
    for tracker in trackers.values():
        feed(tracker, features(workload, fill))
    times = np.sort(np.concatenate([times.ravel() for _, times in fill]))
    for run in range(runs):
        cutoff = int(times[(run + 1) * len(times) // 100])
        expected = np.sort(maps.stale(cutoff))
        results.add("stale", MAP, seconds(maps.stale, cutoff))
        results.add("evict", MAP, seconds(maps.stale, cutoff, erase=True))
        for name, tracker in trackers.items():
            results.add("stale", name, seconds(tracker.candidates, now=cutoff + TTL))
            results.add("ages", name, seconds(tracker.ages))
            started, evicted = time.perf_counter(), tracker.evict(cutoff + TTL)
            results.add("evict", name, time.perf_counter() - started)
            assert np.array_equal(np.sort(np.concatenate(list(evicted.values()))), expected)


def many_tables(standard, batches, tracker, results, runs):
    """The same number of ids, resident and in each batch."""
    wide = Workload(500, standard.size // 500, standard.tables * standard.samples // 500)
    drawn = wide.draw(len(batches))
    with Tracker("wide", "memory://", ttl=TTL) as spread:
        feed(spread, features(wide, wide.fill()))
        for _ in range(runs):
            for name, workload, some, each in (("26", standard, batches, tracker), ("500", wide, drawn, spread)):
                later(workload, some)
                results.add("tables", name, ids_in(some) / seconds(feed, each, features(workload, some)))


def measure(workload, batches, runs):
    results, fill = Results(), workload.fill()
    with Tracker("warm", "memory://", ttl=0) as tracker:
        feed(tracker, features(workload, fill[:2]))
        tracker.evict(force=True), tracker.ages()
    from_empty(workload, fill, results, runs)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        urls = {MEMORY: "memory://", REDIS: enter(harness.service("redis")).url}
        urls[SQLITE] = enter(harness.service("sqlite")).url
        trackers = {name: enter(Tracker("bench", url, ttl=TTL)) for name, url in urls.items()}
        peers = {MAP: enter(CppMaps(workload)), ABSL: enter(CppMaps(workload, absl=True))}
        peers[ZSET] = SortedSets(enter(RedisServer(enter(harness.folder()), "--appendonly", "no")).client)
        for peer in peers.values():
            peer.ingest(fill)
        for tracker in trackers.values():
            feed(tracker, features(workload, fill))
        zipf = workload.draw(batches)
        ingest(workload, "zipf", zipf, peers, trackers, results, runs)
        training_thread(workload, zipf[:200], trackers[REDIS], results)
        uniform, local = workload.draw(batches // 5, "uniform"), {MEMORY: trackers[MEMORY]}
        ingest(workload, "uniform", uniform, {ABSL: peers[ABSL]}, local, results, runs)
        many_tables(workload, zipf[: batches // 5], trackers[MEMORY], results, runs)
        scans(workload, peers[MAP], trackers, results, runs)
    return results


def report(workload, results):
    rows = []

    def versus(title, measure, ours, peer, goal, peer_measure=None):
        own, other, timed = (measure, ours), (peer_measure or measure, peer), measure in ("stale", "ages", "evict")
        ratio, show = (results[other] / results[own], duration) if timed else (results[own] / results[other], rate)
        rows.append([title, results.spread(own, show), f"{peer}: {show(results[other])}", f"**{ratio:.2f}x**", goal])

    versus("Ingest, SDK to Redis to worker", "zipf", REDIS, MAP, "2x")
    versus("The same", "zipf", REDIS, ZSET, "40x")
    versus("The same on the embedded store", "zipf", SQLITE, REDIS, "0.8x")
    versus("Ingest, `memory://`", "zipf", MEMORY, MAP, "4x")
    versus("The same", "zipf", MEMORY, ABSL, "2x")
    versus("The same, uniform ids", "uniform", MEMORY, ABSL, "1.5x")
    versus("The same, all new from empty", "new", MEMORY, ABSL, "1.5x")
    versus("The same, over 500 tables", "tables", "500", "26", "0.67x")
    versus("Finding the stale 1%, `memory://`", "stale", MEMORY, MAP, "10x")
    versus("The same over HTTP", "stale", REDIS, MAP, "10x")
    versus("The age histogram over HTTP", "ages", REDIS, MAP, "10x", "stale")
    versus("A whole `evict()` of 1% over HTTP", "evict", REDIS, MAP, "4x")
    batch, ours = workload.tables * workload.samples / results["zipf", MAP], results["observe", REDIS]
    rows.append(
        [
            "`observe` on the training thread",
            duration(ours),
            f"{MAP}: {duration(batch)}",
            f"**{ours / batch:.1%}**",
            "5%",
        ]
    )
    harness.print_table("Beside the peers", ["Measure", "lastseen (range)", "Peer", "Ratio", "Goal"], rows)


def chart(results, path):
    import matplotlib.pyplot as plt

    names = sorted([ZSET, MAP, ABSL, SQLITE, REDIS, MEMORY], key=lambda name: results["zipf", name])
    ours = (SQLITE, REDIS, MEMORY)
    figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
    labels = [("lastseen: " if name in ours else "") + name.strip("`") for name in names]
    colours = ["#0b7285" if name in ours else "#adb5bd" for name in names]
    axes.bar_label(axes.barh(labels, [results["zipf", name] / 1e6 for name in names], color=colours), fmt=" %.1f")
    axes.set_xlabel("million ids a second, standard workload")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=Workload.rows, help="ids in each of the 26 tables")
    parser.add_argument("--batches", type=int, default=1000, help="in each run; 1,000 take in a snapshot")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--chart", help="write the ingest chart to this file")
    options = parser.parse_args(arguments)
    workload = Workload(rows=options.rows)
    results = measure(workload, options.batches, options.runs)
    report(workload, results)
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
