"""Mapping ids to rows, tracking them and evicting by LRU: lastseen against TorchRec's MCHManagedCollisionModule.

    python -m benchmarks.mapping [--rows N] [--url URL]

Each contestant is filled with the standard workload's ids, then timed on the same Zipf batches, evictions included.
Neither side holds weights. With `--rows` below the workload's 400,000, every round has ids to evict.
"""

import argparse
import logging
import time

import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.mc_modules import LRU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from benchmarks.workload import Workload
from lastseen import Tracker
from lastseen.torchrec import TrackedCollisionCollection, TrackedCollisionModule

INTERVAL = 20


def mch(configs, rows, url):
    cpu = torch.device("cpu")
    modules = {each.name: MCHManagedCollisionModule(rows + 1, cpu, LRU_EvictionPolicy(), INTERVAL) for each in configs}
    collection = ManagedCollisionCollection(modules, configs)

    def step(number, features, timestamps):
        mapped = collection(features)
        collection.evict()
        return mapped

    return step, rows, lambda: None


def tracked(collection, rows, url):
    tracker = Tracker("mapping-benchmark", url=url, reset=True, capacity=rows, order="lru")
    tracker.attach(collection)

    def step(number, features, timestamps):
        tracker.observe(features, timestamps=timestamps)
        mapped = collection(features)
        if number % INTERVAL == INTERVAL - 1:
            tracker.evict()
        collection.evict()
        return mapped

    return step, 0, tracker.close


def modules(configs, rows, url):
    each = {config.name: TrackedCollisionModule(rows + 1) for config in configs}
    return tracked(ManagedCollisionCollection(each, configs), rows, url)


def collection(configs, rows, url):
    return tracked(TrackedCollisionCollection(configs), rows, url)


CONTESTANTS = {
    "MCHManagedCollisionModule": mch,
    "TrackedCollisionModule": modules,
    "TrackedCollisionCollection": collection,
}


def run(step, keys, batches):
    """The seconds that these batches take, and what each was mapped to."""
    inputs = []
    for ids, timestamps in batches:
        lengths = torch.ones(ids.size, dtype=torch.int32)
        features = KeyedJaggedTensor(keys, torch.from_numpy(ids).flatten(), lengths=lengths)
        inputs.append((features, torch.from_numpy(timestamps).flatten()))
    start = time.perf_counter()
    mapped = [step(number, *each).values() for number, each in enumerate(inputs)]
    return time.perf_counter() - start, torch.cat(mapped)


def measure(workload, *, rows, rounds, url):
    """For each contestant, ids a second and the share of lookups that had a row of their own."""
    fill = workload.fill()
    fill += workload.draw(-len(fill) % INTERVAL + INTERVAL)
    timed = workload.draw(rounds * INTERVAL)
    configs = [EmbeddingBagConfig(rows + 1, 4, key, feature_names=[key]) for key in workload.keys]
    for name, make in CONTESTANTS.items():
        step, shared_row, close = make(configs, rows, url)
        run(step, workload.keys, fill)
        seconds, mapped = run(step, workload.keys, timed)
        close()
        yield name, len(mapped) / seconds, (mapped != shared_row).double().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", type=int, default=Workload.tables)
    parser.add_argument("--ids", type=int, default=Workload.rows, help="distinct ids in each table")
    parser.add_argument("--rows", type=int, help="ids that each table has room for; by default all")
    parser.add_argument("--rounds", type=int, default=5, help=f"how many stretches of {INTERVAL} batches to time")
    parser.add_argument("--url", default="memory://", help="a running service, in place of a tracker in this process")
    given = parser.parse_args()
    logging.getLogger("lastseen").setLevel(logging.ERROR)  # full tables show in the last column
    workload = Workload(tables=given.tables, rows=given.ids)
    print(f"{'':28}{'M ids/s':>9}{'ratio':>8}{'own row':>10}")
    baseline = None
    for name, rate, share in measure(workload, rows=given.rows or given.ids, rounds=given.rounds, url=given.url):
        baseline = baseline or rate
        print(f"{name:28}{rate / 1e6:9.2f}{rate / baseline:7.1f}x{share:10.2%}", flush=True)


if __name__ == "__main__":
    main()
