"""A model's recent traffic, the same in every partition: a histogram of its sightings, and each table's spans."""

import numpy as np

from lastseen_core.batch import traffic
from lastseen_core.batch.spans import NO_SPANS
from lastseen_core.batch.traffic import COUNT, FIRST, KEY, LAST, NO_TRAFFIC, Traffic
from lastseen_core.columns import Array
from lastseen_core.policy import clock
from lastseen_core.policy.clock import Silence
from lastseen_core.settings import Settings

_CELLS = 1024
_SPANS_BEHIND, _SPANS_AHEAD = 256, 32
_LEAST_SIGHTINGS = 1000
_ADDS_AT_ONCE = 256


class RecentTraffic:
    """Batches are only noted as they come, and added up when somebody asks.

    What is no longer recent is forgotten at rounds, when every batch is in, so the outcome does not depend on how they
    were merged. Strays that lie ahead then lose weight as the rest does, or they would outweigh it in the end.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cells, self._counts, self._coverage = NO_SPANS, np.empty(0), NO_TRAFFIC.coverage
        self._noted: list[Traffic] = []
        self._adds = 0
        self._now: int | None = None

    def configure(self, settings: Settings) -> None:
        self._add_up()
        self._settings, self._now = settings, None

    def add(self, more: Traffic) -> None:
        """Its keys are table numbers."""
        if len(more.histogram) or len(more.coverage):
            self._noted.append(Traffic(more.histogram.copy(), more.coverage))  # a view would keep its whole body
            self._adds += 1 + len(more.coverage) // 1024
            if self._adds >= _ADDS_AT_ONCE:
                self._bound()

    @property
    def now(self) -> int | None:
        """The time that its sightings bear witness to."""
        self._add_up()
        if self._now is None:
            self._now = clock.witnessed(self._cells, self._counts, self._settings.retentions[0])
        return self._now

    @property
    def strays(self) -> int:
        """About how many recent sightings lie ahead of that."""
        return 0 if (now := self.now) is None else int(np.ceil(self._counts[self._cells[:, LAST] > now].sum()))

    def silences(self, retentions: dict[int, int], now: int) -> dict[int, Silence]:
        """For those of these tables, by number, whose time stands still."""
        self._add_up()
        numbers = np.array(list(retentions), np.int64)
        starts, ends = (self._coverage[:, KEY].searchsorted(numbers, side).tolist() for side in ("left", "right"))
        found = {
            number: clock.stopped_at(self._coverage[start:end], now, retention)
            for (number, retention), start, end in zip(retentions.items(), starts, ends, strict=True)
        }
        return {number: silence for number, silence in found.items() if silence}

    def spans(self, tables: int) -> list[Array]:
        """For each table by number, the stretches in which it had traffic."""
        self._add_up()
        return np.split(self._coverage[:, :COUNT], self._coverage[:, KEY].searchsorted(np.arange(1, tables)))[:tables]

    def forget(self) -> None:
        """Keep the sightings of the last two TTLs, and at least a thousand."""
        if (now := self.now) is None:
            return
        ahead = self._cells[:, FIRST] > now
        behind = np.where(ahead, 0, self._counts)
        recent = self._cells[:, LAST] >= max(now - 2 * self._settings.retentions[1], np.iinfo(np.int64).min)
        kept = recent | (behind[::-1].cumsum()[::-1] - behind < _LEAST_SIGHTINGS)
        counts = np.where(
            ahead, self._counts * (behind[kept].sum() / behind.sum() if behind.any() else 1), self._counts
        )
        kept &= ~ahead | (counts > 1e-3)
        self._cells, self._counts, self._now = self._cells[kept], counts[kept], None

    def discount_strays(self) -> None:
        """When their time comes, strays must not pass for traffic in a table that has stalled."""
        if (now := self.now) is not None:
            self._coverage = self._coverage[self._coverage[:, FIRST] <= now]

    def clamp(self, now: int) -> None:
        self._add_up()
        self._coverage = self._coverage.copy()
        self._coverage[:, :COUNT] = np.minimum(self._coverage[:, :COUNT], now)
        self._cells = np.minimum(self._cells, now)
        self._noted.append(NO_TRAFFIC)

    def save(self) -> tuple[Array, Array, Array]:
        """Cells, their weights, and the coverage."""
        self._add_up()
        return self._cells, self._counts, self._coverage

    def load(self, cells: Array, counts: Array, coverage: Array) -> None:
        """Merge in what `save` gave. The larger weight of each cell stays, so that doing it twice is harmless."""
        self._add_up()
        both = np.concatenate([self._cells, cells]), np.concatenate([self._counts, counts])
        self._cells, self._counts = (
            traffic.binned(*both, self._settings.max_gap, np.maximum) if len(self._cells) else both
        )
        self._noted.append(NO_TRAFFIC._replace(coverage=coverage))

    def _add_up(self) -> None:
        if self._noted:
            cells, max_gap = np.concatenate([each.histogram for each in self._noted]), self._settings.max_gap
            every = np.concatenate([self._cells, cells[:, :COUNT]]), np.concatenate([self._counts, cells[:, COUNT]])
            self._cells, self._counts = traffic.binned(*every, max_gap)
            coverage = np.concatenate([self._coverage, *(each.coverage for each in self._noted)])
            self._coverage, self._noted, self._now = traffic.joined(coverage, max_gap), [], None

    def _bound(self) -> None:
        """Keep the memory bounded, also in a model that has no rounds."""
        self._adds = 0
        self._add_up()
        if len(self._cells) > _CELLS:
            self.forget()
            self._cells, self._counts = traffic.fewer_cells(self._cells, self._counts, _CELLS)
        if len(self._coverage) > _SPANS_AHEAD and (now := self.now) is not None:
            keys, ahead = self._coverage[:, KEY], self._coverage[:, FIRST] > now
            behind = np.bincount(keys[~ahead], minlength=keys[-1] + 1)[keys]
            from_now = traffic.places_in_keys(keys) - behind
            self._coverage = traffic.closed(
                self._coverage, ((from_now > -_SPANS_BEHIND) & (from_now < _SPANS_AHEAD))[1:]
            )
