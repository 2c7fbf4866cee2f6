"""`order="auto"`: what it learns, and that nothing but the log decides it."""

import numpy as np
import pytest

from benchmarks import returns
from lastseen_core import wire
from lastseen_core.batch.combine import combine
from lastseen_core.batch.sightings import parse_batch
from lastseen_core.protocol.batches import Observe
from lastseen_core.protocol.rounds import Evict, Rank
from lastseen_core.settings import Settings
from lastseen_core.state import machine, snapshot
from lastseen_core.state.model import Model
from lastseen_core.state.rounds import MemoryArchive
from tests.core import indexes

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")
SETTINGS = Settings.parse(
    {"unit": "step", "order": "auto", "capacity": 300, "tables": {"b": {"half_life": 50}, "c": {"order": "lfu"}}}
)


def rounds(kind, seed, *, merged=False, restarts=False):
    kernels, found = indexes.kernels_of(kind), []
    (model := Model(kernels, archive := MemoryArchive(), seed=seed)).configure(1, SETTINGS)
    for number in range(12):
        random = np.random.default_rng(number)
        fields = [{"values": returns.zipf(random, 3000, 600), "timestamps": 3 * number + step} for step in range(3)]
        batches = [parse_batch(own | {"keys": list("abc"), "lengths": [200] * 3}, 0) for own in fields]
        for batch in [combine(batches[::-1], SETTINGS, seed)] if merged else batches:
            machine.apply(model, Observe(None, batch))
        found.append(machine.apply(model, Evict(None, None, ""))["evicted"]["ids"].tolist())
        found.append(machine.apply(model, Rank({"a": 50, "b": 7}, None))["listing"]["ids"].tolist())
        if restarts:
            head, chunks = snapshot.capture(model)
            head, *stored = (wire.unseal(wire.seal(part)) for part in (head, *(chunk() for chunk in chunks)))
            snapshot.restore(model := Model(kernels, archive, seed=seed + number), head, stored)
    assert model.tables.learned.ready.tolist().count(True) == 2
    return found


@pytest.mark.parametrize("kind", [indexes.NUMBA, indexes.TORCH, indexes.TRITON_CUDA])
def test_rounds_do_not_depend_on_the_device_the_hash_seed_merging_or_restarts(kind):
    assert rounds(kind, 1, merged=True, restarts=True) == rounds(indexes.NUMBA, 2)


@pytest.mark.parametrize("make", [returns.visits, returns.scan], ids=["where LRU wins", "where LFU wins"])
def test_it_has_about_as_few_returns_as_the_better_of_lru_and_lfu(make):
    ids = make(np.random.default_rng(7))[:90_000]
    auto, *others = (returns.managed(ids, 1500, order) for order in (None, "lru", "lfu"))
    assert auto < 1.05 * min(others) < max(others)
