"""Mapping ids to rows, tracking them and evicting: `manage` against TorchRec's MCHManagedCollisionModule with LRU.

    python -m benchmarks.mapping

Each contestant is filled with the churn workload's ids, and they then take turns on the same batches, evictions
included. Neither side holds weights.
"""

import argparse
import statistics
import time

import numpy as np
import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.mc_modules import LRU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from benchmarks import harness
from benchmarks.workload import Workload
from lastseen import Tracker, manage
from lastseen.torchrec import TrackedCollisionCollection, TrackedCollisionModule

INTERVAL = 20


def mch(configs, rows, url):
    cpu = torch.device("cpu")
    modules = {each.name: MCHManagedCollisionModule(rows + 1, cpu, LRU_EvictionPolicy(), INTERVAL) for each in configs}
    collection = ManagedCollisionCollection(modules, configs)

    def step(features):
        mapped = collection(features)
        collection.evict()
        return mapped

    return step, rows, lambda: None


def tracked(collection, rows, url):
    optimizer = torch.optim.SGD([torch.zeros(1)])
    tracker = manage(collection, optimizer, Tracker("mapping-benchmark", url, unit="step"))

    def step(features):
        mapped = collection(features)
        collection.evict()
        optimizer.step()
        return mapped

    return step, 0, tracker.describe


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


def run(step, shared_row, finish, keys, batches):
    """The seconds that these batches take, and the share of their ids that had a row of their own."""
    lengths = [torch.ones(ids.size, dtype=torch.int32) for ids, _ in batches]
    pairs = zip(batches, lengths, strict=True)
    inputs = [KeyedJaggedTensor(keys, torch.from_numpy(ids).flatten(), lengths=own) for (ids, _), own in pairs]
    start = time.perf_counter()
    own = sum(np.count_nonzero(step(features).values().numpy() != shared_row) for features in inputs)
    finish()
    return time.perf_counter() - start, own / sum(ids.size for ids, _ in batches)


def measure(workload, draw, *, runs, batches, url="memory://"):
    """For each contestant and run, ids a second and the share of lookups that had a row of their own."""
    configs = [EmbeddingBagConfig(workload.rows + 1, 4, key, feature_names=[key]) for key in workload.keys]
    made = {name: make(configs, workload.rows, url) for name, make in CONTESTANTS.items()}
    fill, results = workload.fill(), {name: [] for name in made}
    for number in range(-1, runs):
        some = draw(batches) if number >= 0 else fill + draw(-len(fill) % INTERVAL + INTERVAL)
        for name, contestant in made.items():
            seconds, share = run(*contestant, workload.keys, some)
            results[name] += [(sum(ids.size for ids, _ in some) / seconds, share)] * (number >= 0)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", type=int, default=Workload.tables)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--batches", type=int, default=4 * INTERVAL, help="in each run")
    given = parser.parse_args()
    workload, rows = Workload(tables=given.tables, rows=given.rows), []
    results = measure(workload, workload.churn, runs=given.runs, batches=given.batches)
    for name, own in results.items():
        ratios = [rate / theirs for (rate, _), (theirs, _) in zip(own, next(iter(results.values())), strict=True)]
        rate, share = map(statistics.median, zip(*own, strict=True))
        spread = f"**{statistics.median(ratios):.1f}x** ({min(ratios):.1f} to {max(ratios):.1f})"
        rows.append([f"`{name}`", harness.rate(rate), spread, f"{share:.1%}"])
    harness.print_table("Mapping", ["Module", "Ids a second", "Ratio (range)", "Lookups with their own row"], rows)


if __name__ == "__main__":
    main()
