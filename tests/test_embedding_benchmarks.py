"""The benchmarks of embeddings still run, at a small size, and compare what they claim to."""

import pytest
import torch

from benchmarks.workload import Workload
from tests import needs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")


def test_every_contestant_maps_resident_ids_to_rows_of_their_own():
    needs.module("torchrec")
    from benchmarks import mapping

    workload = Workload(tables=2, rows=300, samples=64)
    results = mapping.measure(workload, workload.draw, runs=1, batches=20)
    assert {name: share for name, [(_, share)] in results.items()} == dict.fromkeys(mapping.CONTESTANTS, 1)


def test_the_timed_step_keeps_its_tables_full_and_finds_a_row_for_every_id():
    from benchmarks import step

    times = step.measure(Workload(tables=2, rows=300, samples=64), {"manage": "memory://"}, runs=1, steps=20)
    assert [len(runs) for runs in times.values()] == [1, 1]


def test_with_room_for_every_id_lastseen_learns_as_an_unbounded_table_does(tmp_path):
    needs.module("torchrec"), needs.module("matplotlib")
    from benchmarks import quality

    chance = torch.Generator().manual_seed(0)
    users, movies = torch.randint(20, (2, 2600), generator=chance).tolist()
    lines = [
        f"{64 * u}::{movie}::{u % 5 + movie % 5}::{9999 - at}"
        for at, (u, movie) in enumerate(zip(users, movies, strict=True))
    ]
    (tmp_path / "log").write_text("\n".join(lines))
    log = quality.read(tmp_path / "log")
    errors, floor = quality.compare(log, 32, seeds=1), quality.unbounded(log)
    assert (log[3].diff() > 0).all()
    assert errors["manage"] == pytest.approx(floor, rel=0.05)
    assert errors["id % N"] > 2 * floor  # every user is a multiple of 32
    quality.plot({32: errors}, floor, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_frozen_modules_are_timed_against_a_filled_mch():
    needs.module("torchrec")
    from benchmarks import freeze

    assert [line[:3] for line in freeze.measure(300, [50_000])] == [("300", "50,000", to) for to in ("Rows", "Vectors")]


def test_other_trainers_are_timed_beside_torchs_modules():
    from benchmarks import trainers

    kind = trainers.Kind(tables=2, rows=300, samples=64, bag=16, settings={"admit_after": 2}, steps=5)
    assert [len(times) for times in trainers.measure(kind, ["memory://"], "m", runs=1)] == [2, 2]
