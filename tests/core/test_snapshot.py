"""The snapshot reader: what format 1 stored stays readable, and no content can crash it."""

import copy
import random
import weakref
from pathlib import Path

import numpy as np
import pytest

from lastseen_core import wire
from lastseen_core.batch.combine import combine
from lastseen_core.batch.sightings import parse_batch
from lastseen_core.errors import Damaged
from lastseen_core.index import choose
from lastseen_core.protocol.log import Entry
from lastseen_core.state import snapshot
from lastseen_core.state.model import Model
from lastseen_core.state.rounds import MemoryArchive
from lastseen_service.journal import Header
from lastseen_service.stores.base import StoredEntry
from tests.calls import apply, everything

STORED = Path(__file__).parent / "format-1"
"""Written by the first release, and never to be written again: a snapshot, and the log entry that followed it."""

JUNK = [None, True, -1, 0, 1, 2**62, 0.5, "", "a", [], [[]], [-1], [None, None], {}, {"a": 1}]


def stored_documents():
    return [wire.unseal((STORED / name).read_bytes()) for name in ("head", "plain", "scored")]


def restored(head, *chunks):
    model = Model(choose("cpu"), MemoryArchive(), seed=1)
    snapshot.restore(model, head, chunks)
    return model


def ask(model, operation, arguments, **body):
    return apply(model, Entry(operation, arguments, 0, "{}"), body)


def replay(model):
    header = Header.unseal(StoredEntry(2, "", (STORED / "entry").read_bytes()))
    apply(model, header.entry, wire.unseal((STORED / "body").read_bytes()))


def test_what_format_1_stored_is_still_read():
    model = restored(*stored_documents())
    for _ in range(2):
        replay(model)
    item = ask(model, "lookup", {"table": "item"}, ids=np.array([1, -(2**63), 2**63 - 1, 7]))
    assert item["last_seen"].tolist() == [0, 90, 100, 110] and item["count"].tolist() == [0, 1, 2, 1]
    assert item["pinned"].tolist() == [False, True, False, False]
    assert ask(model, "lookup", {"table": "user"}, ids=np.array([5]))["score"].tolist() == pytest.approx(
        [0.5], rel=1e-12
    )
    assert (model.clock, model.rounds.latest, model.settings.ttl) == (110, 1, 50)


def mutate(rng, node):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    value, choice = node[key], rng.random()
    if isinstance(value, dict | list) and value and choice < 0.7:
        mutate(rng, value)
    elif isinstance(value, np.ndarray) and value.size and choice < 0.7:
        changed = value.copy()
        changed.flat[rng.randrange(value.size)] = np.array(rng.choice([0, -1, 4097, 2**62])).astype(value.dtype)
        node[key] = rng.choice(
            [changed, changed, value[1:], value.astype(np.float32), value.repeat(2, 0), np.zeros((2, 2))]
        )
    elif choice > 0.9:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(JUNK))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_fuzzed_snapshot_with_valid_checksums_is_refused_or_whole():
    rng, refused = random.Random(0), 0
    for _ in range(600):
        documents = stored_documents()
        mutate(rng, rng.choice([documents[0], *documents]))
        try:
            model = restored(*[wire.unseal(wire.seal(document)) for document in documents])
        except Damaged:
            refused += 1
        else:
            assert sum(model.tables.sizes().values()) == len(everything(model)["ids"]) == 3
            replay(model)
            assert ask(model, "describe", {})["sizes"]
    assert 300 < refused < 600


def test_a_missing_or_repeated_chunk_is_noticed():
    head, plain, scored = stored_documents()
    for chunks in [plain], [plain, plain], [scored, scored]:
        with pytest.raises(Damaged, match="its head says 3"):
            restored(head, *chunks)


def test_a_snapshot_that_is_stored_late_holds_the_ids_that_it_captured():
    from lastseen import Tracker

    with Tracker("m", "memory://", ttl=5) as tracker:
        for now in 0, 10:
            tracker.observe({"a": np.arange(100) + 100 * now}, timestamps=now)
        tracker.evict()
        _, chunks = snapshot.capture(tracker._remote.transport._engine._host._partitions[0][0])
        for now in 20, 30, 40:
            tracker.observe({"a": np.arange(150) + 100 * now}, timestamps=now)
            tracker.evict()
    assert sorted(chunks[0]()["ids"].tolist()) == list(range(1000, 1100))


@pytest.mark.parametrize("hot", [0, 3, 900])
def test_counts_and_flags_far_from_the_rest_survive(hot):
    model, ids = Model(choose("cpu"), MemoryArchive(), seed=1), np.arange(1000)
    count, admitted = np.where(ids < hot, 70_000 + ids**3, 2), ids < hot
    model.tables.seed("a", {"ids": ids, "last_seen": ids, "count": count, "admitted": admitted})
    model.tables.evict([model.tables.find(0, ids[500:507]), model.tables.pinned()[1]], None)
    head, chunks = snapshot.capture(model)
    copied = restored(*(wire.unseal(wire.seal(part)) for part in (head, *(chunk() for chunk in chunks))))
    before, after = (each.tables.indexes[0].records.numpy() for each in (model, copied))
    assert sorted(after.tolist()) == sorted(before[before[:, 2] != 0].tolist()) and len(after) == 993


def test_a_model_keeps_no_part_of_a_batchs_body():
    model, ids = Model(choose("cpu"), MemoryArchive(), seed=1), np.arange(100)
    for time in 1, 2:
        batch = parse_batch({"keys": ["a"], "values": ids, "lengths": [100], "timestamps": ids + time}, 10)
        body = np.frombuffer(wire.seal(combine([batch], model.settings, 0).document()), np.uint8)
        ask(model, "batch", {"origin": None}, **wire.unseal(body.data))
        held = weakref.ref(body)
        del body
        assert held() is None
