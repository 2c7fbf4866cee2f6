"""The making of requests: captured batches are validated, split if they are too large, and merged if they are small.

No merge spans the highest number that the service had at the start, and a batch that must be split is split the same
way every time and merged with nothing. So a request that is sent again counts once.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lastseen._connection.model import RemoteModel
from lastseen._sending.capture import Capture
from lastseen._sending.order import OrderMonitor
from lastseen._sending.validation import BatchValidator
from lastseen_core.batch.sightings import EMPTY, Batch
from lastseen_core.batch.traffic import NO_TRAFFIC
from lastseen_core.errors import LastseenError
from lastseen_core.limits import MAX_KEYS

LAST_PART = 1 << 32
"""The parts of a split batch count from 1, and the last has this number, so a reader can tell when all have come."""

_CAPTURE_OVERHEAD = 4096
_WORTH_MERGING_IN_PROCESS = 1 << 14

Job = Callable[[int | None], None]
"""Work that keeps its place among the batches. It is given the time of the one before, and raises nothing."""


@dataclass(frozen=True)
class Request:
    """A batch, a part of one, or several merged. `sequence` and `now` are those of the last in it."""

    sequence: int
    batch: Batch
    now: int | None
    part: int | None = None
    combined: bool = False
    then: Job | None = None
    """What is to be done once it is acknowledged, before any later request is sent."""


class RequestMaker:
    """The maker of one producer's requests. It serves one thread."""

    def __init__(
        self,
        remote: RemoteModel,
        validator: BatchValidator,
        order: OrderMonitor,
        *,
        highest: int,
        most_ids: int,
        combine: Callable[[list[Batch]], Batch],
        refuse: Callable[[LastseenError], None],
    ) -> None:
        """`highest` is the last number that the service has from this producer, and `most_ids` what fits a body."""
        self._remote, self._validator, self._order = remote, validator, order
        self._highest, self._most_ids, self._combine, self._refuse = highest, most_ids, combine, refuse

    def validated(self, sequence: int, capture: Capture, then: Job | None) -> list[Request]:
        """The request for one batch, or its parts."""
        try:
            batch = self._validator.validate(capture)
            self._order.watch_batch(batch)
        except Exception as error:  # whatever the caller's objects did, this thread must go on
            self._refuse(refusal(f"batch {sequence}", error))
            batch = EMPTY  # its number is still sent, so that the service sees no gap
        now = self._order.now
        if len(batch) <= self._most_ids or not self._remote.transport.remote:
            return [Request(sequence, batch, now, then=then)]
        return split(Request(sequence, batch, now, then=then), self._most_ids)

    def merged(self, requests: list[Request], in_bulk: bool) -> list[Request]:
        remote, settings = self._remote.transport.remote, self._remote.settings
        scored = settings.decays or any(request.batch.has_scores for request in requests)
        most = self._most_ids * 40 // (40 if scored else 24) if remote or in_bulk else _WORTH_MERGING_IN_PROCESS
        groups: list[list[Request]] = []
        ids, keys = 0, set[str]()
        for request in requests:
            ids += request.batch.rows
            keys.update(request.batch.keys)
            last = groups[-1][-1] if groups else request
            apart = (
                last.part is not None or request.part is not None or last.sequence <= self._highest < request.sequence
            )
            if not groups or apart or last.then or settings.admits_at_peaks or ids > most or len(keys) > MAX_KEYS // 2:
                groups.append([])
                ids, keys = request.batch.rows, set(request.batch.keys)
            groups[-1].append(request)
        return [
            group[0] if len(group) == 1 and (group[0].combined or not remote) else self._one(group) for group in groups
        ]

    def _one(self, group: list[Request]) -> Request:
        batch = self._combine([request.batch for request in group])
        return dataclasses.replace(group[-1], batch=batch, combined=True)


def split(request: Request, size: int) -> list[Request]:
    batch = request.batch
    parts = [batch.take(np.arange(at, min(at + size, len(batch)))) for at in range(0, len(batch), size)]
    parts[:-1] = [dataclasses.replace(part, traffic=NO_TRAFFIC) for part in parts[:-1]]  # it counts once
    numbers = [*range(1, len(parts)), LAST_PART]
    return [dataclasses.replace(request, batch=part, part=n) for part, n in zip(parts, numbers, strict=True)]


def weight(nbytes: int) -> int:
    return nbytes + _CAPTURE_OVERHEAD


def weights(requests: list[Request]) -> int:
    return sum(weight(request.batch.nbytes) for request in requests)


def refusal(what: str, error: Exception) -> LastseenError:
    """The error that tells the caller of a batch or a request that was refused."""
    known = isinstance(error, LastseenError)
    refused = (type(error) if known else LastseenError)(f"{what} was refused: {error if known else repr(error)}")
    refused.__cause__ = None if known else error
    assert isinstance(refused, LastseenError)
    return refused
