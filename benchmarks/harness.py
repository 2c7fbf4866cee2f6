"""What the benchmarks share: real servers on a real disk, timing, and tables to print."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch

from lastseen import KeyedJaggedTensorWithTimestamp
from tests.processes import RedisServer, Service

REDIS_OPTIONS = ["--auto-aof-rewrite-min-size", "1gb"]  # as in docker-compose.yml


@contextlib.contextmanager
def folder():
    """Beside the checkout, since /tmp may be memory, where a sync costs nothing."""
    (parent := Path(__file__).parent.parent / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as name:
        yield Path(name)


@contextlib.contextmanager
def service(store, *options):
    """`lastseen serve` with its defaults, on "redis" (appendfsync always) or "sqlite"."""
    with contextlib.ExitStack() as stack:
        where = stack.enter_context(folder())
        if store == "redis":
            options = "--redis-url", stack.enter_context(RedisServer(where, *REDIS_OPTIONS)).url, *options
        yield stack.enter_context(Service(where, "--device", "cpu", *options))


def features(workload, batches):
    """The workload's batches as a data loader hands them over. They share its memory."""
    lengths = {size: torch.ones(size, dtype=torch.int32) for size in {ids.size for ids, _ in batches}}
    return [
        KeyedJaggedTensorWithTimestamp(
            workload.keys, torch.from_numpy(ids).view(-1), torch.from_numpy(times).view(-1), lengths=lengths[ids.size]
        )
        for ids, times in batches
    ]


def feed(tracker, batches):
    """Until a read confirms that the last batch was applied and counted."""
    before = tracker.describe()["sightings"]
    for batch in batches:
        tracker.observe(batch)
    assert tracker.describe()["sightings"] - before == sum(len(batch.values()) for batch in batches)


def seconds(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def median_seconds(work, runs=5):
    return statistics.median(seconds(work) for _ in range(runs))


def cpu_seconds():
    """Of this process and of the servers that it started, with their children that have ended."""
    children = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    return time.process_time() + sum(sum(used[:4]) for used in children)


def resident(process):
    return psutil.Process(process.pid).memory_info().rss


def duration(value):
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.3g} ms" if value >= 1e-3 else f"{value * 1e6:.0f} µs"


def rate(value):
    return f"{value / 1e6:.3g} M/s" if value >= 1e5 else f"{value / 1e3:.3g} k/s"


def print_table(title, columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    print(f"\n### {title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
