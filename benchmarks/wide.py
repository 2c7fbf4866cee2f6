"""Every feature through every interface, on small, large and awkward inputs. The service runs on Redis."""

import argparse
import statistics
import subprocess
import sys
import threading
import time

import numpy as np
import orjson
import psutil
import torch

from benchmarks import harness
from benchmarks.harness import duration, features, feed, median_seconds, print_table, rate, seconds
from benchmarks.workload import START, Workload
from lastseen import KeyedJaggedTensorWithTimestamp, Tracker
from lastseen_core import wire
from tests import processes

RANDOM = np.random.default_rng(1)
POLICIES = {
    "`ttl`": {"ttl": 10**8},
    "`capacity`, lru": {"capacity": 0.99},
    "`capacity`, lfu": {"capacity": 0.99, "order": "lfu"},
    "`capacity`, score": {"capacity": 0.99, "order": "score", "half_life": "1h"},
    "`evict_share`": {"evict_share": 0.01},
    "`min_score`": {"min_score": 1e-9, "half_life": "1d"},
    "`admit_after`": {"admit_after": 3},
}


def random_ids(*shape):
    return RANDOM.integers(-(2**63), 2**63 - 1, shape)


def batch_of(ids, time, lengths=None):
    values = torch.from_numpy(ids.ravel())
    return KeyedJaggedTensorWithTimestamp(["item"], values, torch.full_like(values, time), lengths=lengths)


def post(server, media, bodies):
    for body in bodies:
        server.ok("POST", "m/batches", body=body, headers={"Content-Type": media})
    server.ok("GET", "m")


def batch_sizes(server):
    rows, pool = [], random_ids(4_000_000)
    for size, count in (10, 2000), (1000, 1000), (100_000, 40), (4_000_000, 2):
        drawn, cells = [RANDOM.choice(pool, size) for _ in range(count)], []
        batches = [batch_of(ids, START + n) for n, ids in enumerate(drawn)]
        for url in "memory://", server.url:
            with Tracker("m", url, reset=True) as tracker:
                feed(tracker, [batch_of(pool, START)])
                cells.append(seconds(feed, tracker, batches))
        for media, encode, most in (wire.MEDIA_TYPE, wire.encode, size), ("application/json", _json, 500_000):
            pieces = [ids[at : at + most] for ids in drawn for at in range(0, size, most)]  # a JSON body holds no more
            fields = [{"keys": ["item"], "values": p, "lengths": [len(p)], "timestamps": START} for p in pieces]
            cells.append(seconds(post, server, media, list(map(encode, fields))))
        rows.append([f"{size:,}", *(f"{duration(cell / count)}, {rate(size * count / cell)}" for cell in cells)])
    print_table("A batch", ["Ids", "`memory://`", "SDK", "Binary HTTP", "JSON HTTP"], rows)


def _json(document):
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def shapes(server):
    size, count = 100_000, 50
    pool, counter = random_ids(1_000_000), np.arange(1_000_000)
    histories = torch.full((100,), 1000)
    kinds = {
        "Random ids": lambda n: batch_of(RANDOM.choice(pool, size), START + n),
        "Sequential ids": lambda n: batch_of(RANDOM.choice(counter, size), START + n),
        "Multiples of 2^32": lambda n: batch_of(RANDOM.choice(counter, size) << 32, START + n),
        "High bits only": lambda n: batch_of(RANDOM.choice(counter, size) << 44, START + n),
        "Histories of 1,000": lambda n: batch_of(RANDOM.choice(pool, size), START + n, histories),
        "One hot id": lambda n: batch_of(np.full(size, 7), START + n),
        "Churn: all new, a round every 10 batches": lambda n: batch_of(random_ids(size), START + n),
    }
    rows = []
    for kind, make in kinds.items():
        batches, cells = [make(n) for n in range(2 * count)], []
        for url in "memory://", server.url:
            with Tracker("m", url, reset=True, ttl=20) as tracker:

                def run(first, tracker=tracker, batches=batches, kind=kind):
                    churn = kind.startswith("Churn")
                    for at in range(first, first + count, 10 if churn else count):
                        feed(tracker, batches[at : at + (10 if churn else count)])
                        if churn:
                            tracker.evict()

                run(0)
                cells.append(rate(size * count / seconds(run, count)))
        rows.append([kind, *cells])
    print_table("Shapes of traffic, 100,000 ids a batch", ["Input", "`memory://`", "SDK"], rows)


def policies(server, rows_each):
    workload, rows = Workload(rows=rows_each), []
    fill, zipf = features(workload, workload.fill()), features(workload, workload.draw(150))
    for name, settings in POLICIES.items():
        settings = settings | ({"capacity": int(settings["capacity"] * rows_each)} if "capacity" in settings else {})
        cells = []
        for url in "memory://", server.url:
            server.request("DELETE", "m")
            with Tracker("m", url, **settings) as tracker:
                feed(tracker, fill)
                cells.append(rate(sum(len(batch.values()) for batch in zipf) / seconds(feed, tracker, zipf)))
                cells.append(duration(seconds(tracker.evict)))
        rows.append([name, *cells])
    columns = ["Policy", "`memory://` ingest", "round", "SDK ingest", "round"]
    print_table(f"Policies, {workload.size / 1e6:.3g} M ids in 26 tables", columns, rows)


def reads(server, sizes):
    cells = {}
    for size in sizes:
        ids = random_ids(size)
        server.request("DELETE", "m")
        with Tracker("m", server.url, ttl=98) as tracker:
            feed(tracker, [batch_of(some, START + n) for n, some in enumerate(np.array_split(ids, 100))])
            some, now = ids[:1000], START + 99
            command = ["--model", "m", "--url", server.url]
            paths = "m", "m/ages", "m/history", "m/advice", "m/candidates?limit=0"
            calls = {
                "SDK `lookup`, 1,000 ids": lambda t=tracker, some=some: t.lookup("item", some),
                "JSON `lookup`, 1,000 ids": lambda s=some: server.ok(
                    "POST", "m/lookup", {"table": "item", "ids": s.tolist()}
                ),
                "SDK `candidates`, 1%": tracker.candidates,
                "JSON `candidates`, 1%": lambda: server.ok("GET", "m/candidates"),
                "SDK `ages`": tracker.ages,
                "SDK `advice`": tracker.advice,
                "CLI `candidates`": lambda command=command: processes.run("candidates", *command).check_returncode(),
                "CLI `ages`": lambda command=command: processes.run("ages", *command).check_returncode(),
                "Dashboard, all its reads": lambda paths=paths: [server.ok("GET", path) for path in paths],
            }
            for name, call in calls.items():
                cells.setdefault(name, []).append(duration(median_seconds(call)))
            rounds = [seconds(tracker.evict, now + n) for n in range(5)]
            cells.setdefault("SDK `evict`, 1%", []).append(duration(statistics.median(rounds)))
    print_table(
        "Reads and rounds, by ids in the table",
        ["Call", *(f"{size:,}" for size in sizes)],
        [[name, *row] for name, row in cells.items()],
    )


def slowest(server, rows_each):
    """Small requests beside a trainer that fills an empty model, so that it grows and takes snapshots meanwhile."""
    workload, done = Workload(rows=rows_each), threading.Event()
    batch = {"keys": ["t0"], "values": [1], "lengths": [1], "timestamps": START}
    calls = {"POST /batches": ("m/batches", batch), "POST /lookup": ("m/lookup", {"table": "t0", "ids": [1]})}
    waits = {name: [] for name in calls}

    def ask(name):
        while not done.wait(0.005):
            waits[name].append(seconds(server.ok, "POST", *calls[name]))

    server.request("DELETE", "m")
    with Tracker("m", server.url) as tracker:
        batches = features(workload, workload.fill() + workload.draw(400))
        askers = [threading.Thread(target=ask, args=(name,)) for name in calls]
        for asker in askers:
            asker.start()
        for each in batches:
            tracker.observe(each)
            time.sleep(0.02)
        done.set()
        for asker in askers:
            asker.join()
    rows = [[name, *map(duration, np.quantile(times, [0.5, 0.99, 1]))] for name, times in waits.items()]
    print_table("Latency during growth and snapshots", ["Call", "Median", "99%", "Slowest"], rows)


def starts(server):
    def python(code, **environment):
        subprocess.run([sys.executable, "-c", code], check=True, env=processes.ENVIRONMENT | environment)

    first = (
        "import lastseen; t = lastseen.Tracker('m', 'memory://', ttl=1); t.observe({'a': [1]}, timestamps=1); t.evict()"
    )
    with harness.folder() as empty:
        fresh = seconds(python, first, NUMBA_CACHE_DIR=str(empty))
    family = [psutil.Process(server.popen.pid), *server.children()]
    before = sum(sum(process.cpu_times()[:2]) for process in family)
    time.sleep(10)
    idle = (sum(sum(process.cpu_times()[:2]) for process in family) - before) / 10
    rows = [
        ["`import lastseen`", duration(median_seconds(lambda: python("import lastseen")))],
        ["`import torch`, for scale", duration(median_seconds(lambda: python("import torch"), 3))],
        ["`lastseen --help`", duration(median_seconds(lambda: processes.run("--help")))],
        ["A program's first batch and round, `memory://`", duration(median_seconds(lambda: python(first), 3))],
        ["The same on a fresh install, which compiles the kernels", duration(fresh)],
        ["Idle `lastseen serve` with one model", f"{idle:.1%} of a core"],
    ]
    print_table("Starting and idling", ["Measure", ""], rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {
        "batches": batch_sizes,
        "shapes": shapes,
        "policies": lambda server: policies(server, options.rows),
        "reads": lambda server: reads(server, options.sizes),
        "slowest": lambda server: slowest(server, options.rows),
        "starts": starts,
    }
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--rows", type=int, default=Workload.rows, help="ids in each of the 26 tables")
    parser.add_argument("--sizes", type=int, nargs="*", default=[1000, 1_000_000, 10_000_000, 100_000_000])
    options = parser.parse_args(arguments)
    for name in options.only:
        with harness.service("redis") as server:
            server.ok("PUT", "m", {})
            parts[name](server)


if __name__ == "__main__":
    main()
