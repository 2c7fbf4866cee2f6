"""The time of a sparse training step under `manage`, against `nn.Embedding` with `id % N`.

    python -m benchmarks.step [--store redis] [--device cuda]

The churn workload goes through 26 embeddings of width 16, with sparse SGD and one torch thread. The tables are full
before timing starts. The contestants take turns in one process, and a run is long enough to hold several rounds.
"""

import argparse
import contextlib
import statistics
import time

import torch
from torch import nn

import lastseen
from benchmarks import harness
from benchmarks.workload import Workload

WIDTH = 16


class Hashed(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids % self.num_embeddings)


class Model(nn.ModuleDict):
    def forward(self, ids):
        return sum(table(own).square().sum() for table, own in zip(self.values(), ids, strict=True))


class Trainer:
    def __init__(self, kind, workload, device):
        self.device = torch.device(device)
        self.model = Model({key: kind(workload.rows, WIDTH, sparse=True, device=device) for key in workload.keys})
        self.optimizer, self.tracker = torch.optim.SGD(self.model.parameters(), lr=1e-4), None

    def run(self, batches):
        """Wall and CPU seconds a step. The time includes sending the last batch."""
        started, used = time.perf_counter(), harness.cpu_seconds()
        for ids, _ in batches:
            self.optimizer.zero_grad()
            self.model(torch.from_numpy(ids).to(self.device, non_blocking=True)).backward()
            self.optimizer.step()
        if self.tracker:
            self.tracker.describe()
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - started) / len(batches), (harness.cpu_seconds() - used) / len(batches)


def measure(workload, urls, *, runs, steps, device="cpu"):
    """For each contestant, the wall and CPU seconds of a step in each run."""
    trainers = {"`nn.Embedding`, `id % N`": Trainer(Hashed, workload, device)}
    for name, url in urls.items():
        trainers[name] = trainer = Trainer(lastseen.DynamicEmbedding, workload, device)
        trainer.tracker = lastseen.manage(trainer.model, trainer.optimizer, lastseen.Tracker("step", url, unit="step"))
    warm_up, times = workload.fill() + workload.churn(steps), {name: [] for name in trainers}
    for trainer in trainers.values():
        trainer.run(warm_up)
    for _ in range(runs):
        batches = workload.churn(steps)
        for name, trainer in trainers.items():
            times[name].append(trainer.run(batches))
    for trainer in list(trainers.values())[1:]:
        assert not any(table.overflows or table.free_rows for table in trainer.model.values())
        trainer.tracker.close()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", nargs="*", default=["redis"], choices=["redis", "sqlite"])
    parser.add_argument("--device", default="cpu", help="of the model and its batches")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=150)
    for option, default in ("tables", 26), ("rows", 100_000), ("samples", 4096):
        parser.add_argument(f"--{option}", type=int, default=default)
    given = parser.parse_args()
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        urls = {f"`manage`, on {store}": stack.enter_context(harness.service(store)).url for store in given.store}
        workload = Workload(given.tables, given.rows, given.samples)
        times = measure(
            workload, {"`manage`": "memory://"} | urls, runs=given.runs, steps=given.steps, device=given.device
        )
    base, rows = next(iter(times.values())), []
    for name, own in times.items():
        ratios = [wall / theirs for (wall, _), (theirs, _) in zip(own, base, strict=True)]
        wall, cpu = (harness.duration(statistics.median(column)) for column in zip(*own, strict=True))
        rows.append([name, wall, f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})", cpu])
    harness.print_table("A training step", ["Contestant", "Step", "Ratio (range)", "CPU, all processes"], rows)


if __name__ == "__main__":
    main()
