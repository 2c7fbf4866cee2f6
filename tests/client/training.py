"""Short ways to feed a tracker and read it, and a small run whose right results the dict model gives."""

import random

import torch

from lastseen import DynamicEmbedding
from tests.reference import Reference

TTL, EVERY, IDS = 6, 5, list(range(100))


def see(tracker, ids, time=None, table="item", **more):
    tracker.observe({table: torch.tensor(list(ids), dtype=torch.int64)}, timestamps=time, **more)


def listed(result):
    return {table: ids.tolist() for table, ids in result.items() if len(ids)}


def known(tracker, ids, table="item"):
    """Id -> (last seen, count), for those that are tracked."""
    found = tracker.lookup(table, ids)
    rows = zip(ids, found.found.tolist(), found.last_seen.tolist(), found.count.tolist(), strict=True)
    return {id_: (time, count) for id_, tracked, time, count in rows if tracked}


def attached(tracker):
    embedding = DynamicEmbedding(len(IDS), 2, table="item")
    tracker.attach(embedding)
    return embedding


def train(tracker, embedding, ids, time=None):
    see(tracker, ids, time)
    embedding(torch.tensor(list(ids), dtype=torch.int64))


def rows(embedding):
    return set(embedding.ids().tolist())


def batch(step, rank=0):
    """Ids drift upwards, and now and then an old one returns."""
    rng = random.Random(step * 10 + rank)
    return [*rng.choices(range(step, step + 8), k=4), rng.randrange(step + 1)]


def unbroken(steps, world=1):
    """Step -> what is tracked after it, as `known` gives it."""
    reference, after = Reference(ttl=TTL), {}
    for step in range(1, steps + 1):
        reference.observe([("item", id_, step) for rank in range(world) for id_ in batch(step, rank)])
        if step % EVERY == 0:
            reference.evict(step)
        after[step] = {id_: (row.last_seen, row.count) for id_, row in reference.tables["item"].items()}
    return after
