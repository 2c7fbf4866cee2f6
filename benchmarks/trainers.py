"""A step and a checkpoint under `manage` in many kinds of model, against torch's own modules with `id % N`.

    python -m benchmarks.trainers [--only NAME ...]

Each kind changes one thing in a model of 8 tables of 50,000 rows and width 32, with 1,024 samples of the churn workload
a batch and sparse SGD. One torch thread. The contestants take turns, and each figure is the median of three runs.
"""

import argparse
import dataclasses
import functools
import io
import statistics

import torch
from torch import nn, optim

import lastseen
from benchmarks import harness
from benchmarks.workload import Workload

WIDTH = 32


@dataclasses.dataclass(frozen=True)
class Kind:
    tables: int = 8
    rows: int = 50_000
    samples: int = 1024
    bag: int = 0
    """The ids in a bag, if the modules pool."""
    optimizer: type = optim.SGD
    options: dict = dataclasses.field(default_factory=dict)
    settings: dict = dataclasses.field(default_factory=dict)
    steps: int = 100


KINDS = {
    "As described": Kind(),
    "2 tables of 2,000, 64 samples": Kind(2, 2000, 64, steps=600),
    "200 tables of 5,000, 256 samples": Kind(200, 5000, 256, steps=30),
    "1 table of 2 M, 65,536 samples": Kind(1, 2_000_000, 65_536, steps=60),
    "Bags of 16": Kind(bag=16, samples=4096),
    "Bags of 16 with padding": Kind(bag=16, samples=4096, options={"padding_idx": 0}),
    "Sparse Adagrad": Kind(optimizer=optim.Adagrad),
    "Dense Adam": Kind(optimizer=optim.Adam, options={"sparse": False}, steps=15),
    "bfloat16": Kind(options={"dtype": torch.bfloat16}),
    "`init_fn`": Kind(options={"init_fn": functools.partial(nn.init.normal_, std=0.01)}),
    "Event time and a TTL": Kind(settings={"unit": "s", "ttl": "10h"}),
    "Admission": Kind(settings={"admit_after": 2}),
    "Admission with a sketch": Kind(settings={"admit_after": 2, "admit_sketch": 200_000}),
    "Scores": Kind(settings={"order": "score", "half_life": 100}),
}


class Trainer:
    """With no `url`, torch's own modules."""

    def __init__(self, kind, url, name):
        self.kind, options = kind, {"sparse": True} | kind.options | ({"mode": "sum"} if kind.bag else {})
        if url:
            module = lastseen.DynamicEmbeddingBag if kind.bag else lastseen.DynamicEmbedding
        else:
            module, _ = nn.EmbeddingBag if kind.bag else nn.Embedding, options.pop("init_fn", None)
        self.model = nn.ModuleList(module(kind.rows, WIDTH, **options) for _ in range(kind.tables))
        self.optimizer = kind.optimizer(self.model.parameters(), lr=1e-4)
        self.tracker = url and lastseen.Tracker(name, url, **{"unit": "step"} | kind.settings)
        if url:
            lastseen.manage(self.model, self.optimizer, self.tracker)

    def train(self, batches, learn=True):
        for ids, times in batches:
            if self.tracker and self.tracker.unit != "step":
                self.tracker.set_time(torch.from_numpy(times[0]))
            given = torch.from_numpy(ids)
            given = given.unfold(1, self.kind.bag, self.kind.bag) if self.kind.bag else given
            self.optimizer.zero_grad()
            pairs = zip(self.model, given, strict=True)
            loss = sum(table(own if self.tracker else own % self.kind.rows).square().sum() for table, own in pairs)
            if learn:
                loss.backward()
            self.optimizer.step()
        if self.tracker:
            self.tracker.describe()

    def save_and_load(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], saved := io.BytesIO())
        saved.seek(0)
        for part, state in zip((self.model, self.optimizer), torch.load(saved), strict=True):
            part.load_state_dict(state)


def measure(kind, urls, name, runs=3):
    """For torch's modules and then each URL, the seconds of a step, and of a save with its load."""
    workload = Workload(kind.tables, kind.rows, kind.samples)
    trainers, fill = [Trainer(kind, url, name) for url in (None, *urls)], workload.fill()
    fill, warm_up = fill * kind.settings.get("admit_after", 1), workload.churn(kind.steps)
    for trainer in trainers:
        trainer.train(fill, learn=False)
        trainer.train(warm_up)
    steps = []
    for _ in range(runs):
        batches = workload.churn(kind.steps)
        steps.append([harness.seconds(trainer.train, batches) / kind.steps for trainer in trainers])
    saves = [harness.median_seconds(trainer.save_and_load, runs) for trainer in trainers]
    for trainer in trainers[1:]:
        trainer.tracker.close()
    return list(map(statistics.median, zip(*steps, strict=True))), saves


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=KINDS, default=list(KINDS))
    torch.set_num_threads(1)
    names, rows = parser.parse_args().only, []
    with harness.service("redis") as server:
        for number, name in enumerate(names):
            cells = []
            for base, *ours in measure(KINDS[name], ["memory://", server.url], f"m{number}"):
                cells += [harness.duration(base), *(f"{own / base:.1f}x" for own in ours)]
            server.ok("DELETE", f"m{number}")
            rows.append([name, *cells])
    columns = ["Kind", "Torch's step", "`manage`", "On Redis", "Torch's save and load", "`manage`", "On Redis"]
    harness.print_table("Other trainers", columns, rows)


if __name__ == "__main__":
    main()
