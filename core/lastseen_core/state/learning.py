"""What a partition has learnt, as the pieces that checkpoints and snapshots hold."""

from collections.abc import Iterator

from lastseen_core.layout import SAMPLE_WIDTH
from lastseen_core.protocol.checkpoints import Piece
from lastseen_core.state.model import Model

_SLOTS_IN_A_PIECE = 1 << 20


def count_pieces(model: Model) -> int:
    learned = model.tables.learned
    return bool(len(learned.tables)) + -(-len(learned.sketch.slots) // _SLOTS_IN_A_PIECE)


def pieces(model: Model) -> Iterator[Piece]:
    """They share no memory with the model."""
    learned, names = model.tables.learned, list(model.tables.numbers)
    partition, partitions, slots = model.partition, model.settings.partitions, learned.sketch.slots
    if len(learned.tables):
        cells, values, sample = (part.ravel() for part in learned.save())
        yield {
            "names": names,
            "evidence": {
                "partition": partition,
                "partitions": partitions,
                "cells": cells,
                "values": values,
                "sample": sample,
            },
        }
    for start in range(0, len(slots), _SLOTS_IN_A_PIECE):
        some = slots[start : start + _SLOTS_IN_A_PIECE].copy()
        yield {
            "names": [],
            "sketch": {
                "partition": partition,
                "partitions": partitions,
                "size": len(slots),
                "start": start,
                "slots": some,
            },
        }


def load(model: Model, piece: Piece) -> None:
    """Merge in a checked piece, if it is one of these."""
    tables = model.tables
    if evidence := piece.get("evidence"):
        numbers, sample = tables.number(piece["names"]), evidence["sample"].reshape(-1, SAMPLE_WIDTH)
        tables.learned.load(numbers, evidence["cells"], evidence["values"], sample)
        tables.refresh_policies()
    if sketch := piece.get("sketch"):
        tables.learned.sketch.merge(sketch["size"], sketch["start"], sketch["slots"])
