"""A model as documents: one head, and chunks of records packed as narrowly as their values allow."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import BaseModel, Field

from lastseen_core import columns
from lastseen_core.batch.sightings import parse_spans
from lastseen_core.columns import Array
from lastseen_core.errors import Damaged, TooLarge
from lastseen_core.index.base import Index
from lastseen_core.layout import ID, META
from lastseen_core.policy.causes import CAUSES
from lastseen_core.protocol.checkpoints import Restored
from lastseen_core.protocol.fields import Count, Time
from lastseen_core.protocol.pieces import checked_guards, checked_piece
from lastseen_core.protocol.records import CHUNK_ROWS, Chunk, checked, pack, unpack
from lastseen_core.protocol.registration import stored_settings
from lastseen_core.settings import Name
from lastseen_core.state import learning
from lastseen_core.state.checkpoints import load_guards, save_guards
from lastseen_core.state.model import Model
from lastseen_core.state.rounds import Rounds, Summary
from lastseen_core.state.staging import Staging
from lastseen_core.state.writers import ANONYMOUS, Writers
from lastseen_core.stats.history import History
from lastseen_core.wire import Document

_Tally = Annotated[int, Field(ge=0, lt=2**62)]


class _Head(BaseModel):
    """A snapshot's first document. These names are stored. Those with a default are absent from 0.1.0's."""

    revision: int
    settings: str
    names: list[Name]
    sizes: list[Count]
    pins: dict[str, Any]
    spans: Any
    returns: Document
    history: History
    producers: list[tuple[str, int, int, int | None]]
    latest: _Tally
    first_kept: _Tally
    evicted: list[_Tally] = Field(min_length=len(CAUSES), max_length=len(CAUSES))
    summaries: list[Summary]
    producer_times: dict[str, Time] = {}
    writers: tuple[int, dict[str, int], list[str]] = (0, {ANONYMOUS: 0}, [])
    restored: dict[str, Restored] = {}
    guards: Document | None = None
    staging: dict[str, tuple[int, float, int]] = {}
    """By restore: its count of pieces, and when it was touched. The pieces follow the chunks."""


class _Bytes:
    """A column whose values are mostly near its least, as one byte each and the few that a byte cannot hold."""

    def __init__(self, column: Array) -> None:
        self._least = column.min() if len(column) else column.dtype.type(0)
        far = np.flatnonzero((distances := column - self._least) > 255)
        few = 8 * len(far) <= len(column)  # or listing them would take more room than it saves
        self._near, self._far = (distances.astype(np.uint8), far) if few else (distances, far[:0].copy())
        self._values = column[self._far]

    def whole(self) -> Array:
        column: Array = np.add(self._near, self._least, dtype=self._values.dtype)
        column[self._far] = self._values
        return column


class _Chunk:
    """Some records as they were, in as little memory as is quick: this copy sets a worker's peak.

    Their ids, most of the bytes, change only after a removal, so they are borrowed.
    """

    def __init__(self, index: Index, start: int) -> None:
        records = index.records[start : start + CHUNK_ROWS].cpu().numpy()
        live = records[:, META] != 0 if len(index) < len(index.records) else None
        packed = pack(records if live is None else records.compress(live, 0))
        self._live, self._lock = None if live is None else np.packbits(live), threading.Lock()
        self._small = {"tags": _Bytes(packed["tags"]), "count": _Bytes(packed["count"])}
        self._packed = {key: None if key in self._small else value for key, value in packed.items()}
        self.size, self._borrowed = len(packed["ids"]), None
        if index.device.type == "cpu":
            self._packed["ids"], self._borrowed = None, records[:, ID]
            index.borrowers.add(self)

    def document(self) -> Document:
        with self._lock:
            return self._packed | {key: column.whole() for key, column in self._small.items()} | {"ids": self._ids()}

    def _ids(self) -> Any:
        if (ids := self._borrowed) is None:
            return self._packed["ids"]
        return ids.copy() if self._live is None else ids[np.unpackbits(self._live, count=len(ids)).view(bool)]

    def give_back(self) -> None:
        with self._lock:
            self._packed["ids"], self._borrowed = self._ids(), None


def capture(model: Model) -> tuple[Document, list[Callable[[], Document]]]:
    """The head, and a function for each chunk. Another thread may call them while the model goes on."""
    tables, staging = model.tables, model.staging
    head = {
        "revision": model.revision,
        "settings": model.settings.text,
        "names": list(tables.numbers),
        "sizes": [len(index) for index in tables.indexes],
        "pins": dict(tables.pins),
        "spans": model.spans,
        "returns": model.returns.save(),
        "history": dataclasses.asdict(model.history),
        "producers": [(name, p["sequence"], p["part"], p["gap"]) for name, p in model.producers.progress.items()],
        "producer_times": {name: p["now"] for name, p in model.producers.progress.items() if p["now"] is not None},
        "writers": (model.writers.writes, dict(model.writers.latest), list(model.writers.abandoned)),
        "guards": save_guards(model),
        "restored": model.restored,
        "staging": {name: (len(staging.pieces[name]), *touched) for name, touched in staging.touched.items()},
        "latest": model.rounds.latest,
        "first_kept": model.rounds.first_kept,
        "evicted": model.rounds.evicted,
        "summaries": list(map(tuple, model.rounds.summaries)),
    }

    own = (_Chunk(index, start) for index in tables.indexes for start in range(0, len(index.records), CHUNK_ROWS))
    chunks: list[Callable[[], Document]] = [chunk.document for chunk in own if chunk.size]
    staged = [{"staged": (name, n), "piece": piece} for name, own in staging.pieces.items() for n, piece in own.items()]
    learnt: list[Document] = [{"learnt": piece} for piece in learning.pieces(model)]
    return head, chunks + [document.copy for document in staged + learnt]


def restore(model: Model, head: Document, chunks: Iterable[Document]) -> None:
    """Fill a new model."""
    try:
        tables, saved = model.tables, _Head.model_validate(head)
        tables.number(saved.names)
        model.configure(saved.revision, stored_settings(saved.settings))
        model.accept(parse_spans(saved.spans).copy())
        guards = None if saved.guards is None else checked_guards(saved.guards, model.spans, model.settings.unit)
        load_guards(model, guards, model.spans, saved.names)
        model.returns.load(saved.returns, len(saved.names))
        model.history = saved.history
        _check_head(saved)
        model.producers.progress = {
            name: {"sequence": sequence, "part": part, "gap": gap, "now": saved.producer_times.get(name)}
            for name, sequence, part, gap in saved.producers
        }
        model.writers, model.restored = Writers(*saved.writers), saved.restored
        model.staging = Staging({name: {} for name in saved.staging}, {n: s[1:] for n, s in saved.staging.items()})
        model.rounds = Rounds(saved.latest, saved.first_kept, saved.summaries, saved.evicted)
        tables.pins = {name: columns.ids(ids).copy() for name, ids in saved.pins.items()}
        for index, size in zip(tables.indexes, saved.sizes, strict=True):
            index.reserve(size + size // 8)
        for chunk in chunks:
            if "staged" in chunk:
                model.staging.pieces[chunk["staged"][0]][chunk["staged"][1]] = checked_piece(chunk["piece"])
            elif "learnt" in chunk:
                learning.load(model, checked_piece(chunk["learnt"]))
            else:
                rows = unpack(checked(cast(Chunk, chunk), len(tables.numbers)))
                tables.indexes["score" in chunk].load([torch.from_numpy(rows)])
    except (AttributeError, IndexError, KeyError, OverflowError, TooLarge, TypeError, ValueError) as error:
        raise Damaged(f"the snapshot is malformed: {error!r}") from error
    if any(len(model.staging.pieces[name]) != count for name, (count, *_) in saved.staging.items()):
        raise Damaged("the snapshot lacks some of the pieces that were staged")
    if (loaded := [len(index) for index in tables.indexes]) != saved.sizes:
        raise Damaged(f"the snapshot holds {sum(loaded):,} ids, but its head says {sum(saved.sizes):,}")
    for wide, index in enumerate(tables.indexes):
        if any(tables.policies.each[number].scored != wide for number in index.sizes.nonzero().flatten().tolist()):
            raise Damaged("the snapshot's scores do not fit its settings")


def _check_head(head: _Head) -> None:
    """What the types of its fields cannot say."""
    points = [*head.history.sizes, *head.history.peaks, head.history.evicted]
    for series in head.history.clocks, *points, *(summary.causes for summary in head.summaries):
        columns.ids(series)
    counts = {len(head.history.clocks), len(head.history.sizes), len(head.history.peaks) - 1}
    if len(counts) > 1 or any(len(sizes) > len(head.names) for sizes in points):
        raise ValueError("its history does not fit its tables")
    if head.history.interval < 0:
        raise ValueError("its history has a negative interval")
    if any(len(summary.causes) != len(CAUSES) for summary in head.summaries):
        raise ValueError("a round's causes are not whole")
