"""The event time of a managed model's lookups, from `set_time` or from features that carry timestamps."""

from typing import Any

import numpy as np
from torch import Tensor

from lastseen._embeddings.transfers import arguments, read
from lastseen_core import columns
from lastseen_core.columns import Array
from lastseen_core.errors import InvalidInput

_WITNESSES = 0.02


class EventTime:
    """The times that were last given. An id whose own cannot be told gets the batch's."""

    def __init__(self) -> None:
        self.now: int | None = None
        """The batch's time: one that a fair share of its timestamps has reached, so that a stray does not set it."""
        self._given = np.empty(0, np.int64)
        self._carried: list[tuple[Tensor, Array]] = []

    def set(self, times: Any) -> None:
        given = np.atleast_1d(times.numpy(force=True) if isinstance(times, Tensor) else np.asarray(times))
        self._given, self._carried = columns.times(given.reshape(-1), "the time").astype(np.int64), []
        self._settle(self._given)

    def carry(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A forward pre-hook, which takes the timestamps of any features among the arguments."""
        found = [each for each in arguments([args, kwargs]) if isinstance(getattr(each, "timestamps", None), Tensor)]
        if found and not self._carries(found):
            self._carried = [
                (each.values(), columns.times(read(each.timestamps), "timestamps").astype(np.int64)) for each in found
            ]
            self._given = self._given[:0]
            self._settle(np.concatenate([times for _, times in self._carried]))

    def of(self, ids: Tensor, offsets: Tensor | None) -> Array | int:
        """The time of each id in a lookup, or of all."""
        if self.now is None and ids.numel():
            raise InvalidInput(
                'this model counts event time, so call tracker.set_time before its lookups, or use unit="step"'
            )
        for values, times in self._carried:
            start = (ids.data_ptr() - values.data_ptr()) // values.element_size()
            if ids.is_contiguous() and ids.dtype == values.dtype and 0 <= start <= len(times) - ids.numel():
                return times[start : start + ids.numel()]
        given, size = self._given, ids.numel()
        if offsets is not None and len(offsets) - len(given) in (0, 1) and len(given):
            bags = read(offsets)[: len(given)].searchsorted(np.arange(size), "right") - 1
            return np.asarray(given[bags.clip(0)])
        if size and len(given) in (size, *ids.shape[:1]):
            return given.repeat(size // len(given))
        return self.now or 0

    def _carries(self, found: list[Any]) -> bool:
        """Whether an outer module has seen this batch. A loader may refill the same tensors, so the times decide."""
        return len(found) == len(self._carried) and all(
            each.values() is values and np.array_equal(read(each.timestamps), times)
            for each, (values, times) in zip(found, self._carried, strict=True)
        )

    def _settle(self, times: Array) -> None:
        if len(times):
            place = len(times) - 1 - int(_WITNESSES * len(times))
            self.now = int(np.partition(times, place)[place])
