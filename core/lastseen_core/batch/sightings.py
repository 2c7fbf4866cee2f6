"""A batch of sightings: validated whole, once, into a type that the rest trusts."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lastseen_core import columns
from lastseen_core.batch.spans import MAX_SPANS, NO_SPANS, spans_of, union
from lastseen_core.batch.traffic import COUNT, KEY, NO_TRAFFIC, Traffic, added, assumed, parse_traffic, traffic_of
from lastseen_core.columns import Array
from lastseen_core.errors import InvalidInput, TooLarge
from lastseen_core.layout import PLACE
from lastseen_core.limits import MAX_COUNT, MAX_KEYS, MAX_NAME
from lastseen_core.units import INT64_MAX, INT64_MIN
from lastseen_core.wire import Document

_LEAST_PADDING = 64
_PER_ID = ("values", "timestamps", "counts", "value_shows", "value_clicks")


@dataclass(frozen=True, slots=True)
class Batch:
    """A validated batch of sightings: ids and their timestamps, grouped by feature key.

    `values[offsets[i]:offsets[i + 1]]` are the ids of `keys[i]`. The fields are those of POST /batches.
    """

    keys: list[str]
    offsets: Array
    values: Array
    timestamps: Array
    """Of any integer type, and counted from `time_base`."""
    spans: Array
    """The stretches of time that the batch covered before it was combined or cut."""
    time_base: int = 0
    counts: Array | None = None
    value_shows: Array | None = None
    """Occurrences, decayed to the id's timestamp. Without them, `counts` serve."""
    value_clicks: Array | None = None
    traffic: Traffic = NO_TRAFFIC
    """That of the whole batch, before it was combined or cut."""
    visits: Array | None = None
    """What combining hid of the sampled ids: see `sampling`. Without them, each entry is a visit."""
    shifts: Array | None = None
    """With `visits`, which sample they cover in each key."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def newest(self) -> int | None:
        return int(self.spans[-1, 1]) if len(self.spans) else None

    @property
    def has_scores(self) -> bool:
        return self.value_shows is not None or self.value_clicks is not None

    @property
    def nbytes(self) -> int:
        visits = 0 if self.visits is None else self.visits.nbytes
        return visits + sum(column.nbytes for column in self._columns().values())

    @property
    def rows(self) -> int:
        """Its entries and its visits, which take about as much room each."""
        return len(self) + (0 if self.visits is None else len(self.visits))

    def times(self) -> Array:
        return columns.widened(self.time_base, self.timestamps)

    def occurrences(self) -> Array:
        return np.ones(len(self), np.int64) if self.counts is None else self.counts.astype(np.int64, copy=False)

    def sightings(self) -> Array:
        """How many each key has."""
        sizes = self.offsets[1:] - self.offsets[:-1]
        if self.counts is not None and len(filled := np.flatnonzero(sizes)):
            sizes[filled] = np.add.reduceat(self.counts, self.offsets[filled], dtype=np.int64)
        return np.asarray(sizes)

    def shows(self) -> Array:
        return self.occurrences().astype(np.float64) if self.value_shows is None else self.value_shows

    def clicks(self) -> Array:
        return np.zeros(len(self)) if self.value_clicks is None else self.value_clicks

    def document(self) -> Document:
        """The batch as the log stores it, and as POST /batches takes it. These keys never change."""
        fields = {
            "keys": self.keys, "offsets": self.offsets, "spans": self.spans, "time_base": self.time_base,
            "values": self.values, "timestamps": self.timestamps, "counts": self.counts,
            "value_shows": self.value_shows, "value_clicks": self.value_clicks,
            "histogram": self.traffic.histogram, "coverage": self.traffic.coverage,
            "visits": self.visits, "shifts": self.shifts,
        }  # fmt: skip
        return {key: value for key, value in fields.items() if value is not None}

    @classmethod
    def from_document(cls, fields: Document) -> "Batch":
        needed = (fields[key] for key in ("keys", "offsets", "values", "timestamps", "spans", "time_base"))
        keys, offsets, values, timestamps, spans, base = needed
        counts, shows, clicks = map(fields.get, ("counts", "value_shows", "value_clicks"))
        summed = "histogram" in fields  # 0.1.0 logged only the spans
        traffic = Traffic(fields["histogram"], fields["coverage"]) if summed else assumed(spans, len(keys), 100)
        visits, shifts = fields.get("visits"), fields.get("shifts")
        return cls(keys, offsets, values, timestamps, spans, base, counts, shows, clicks, traffic, visits, shifts)

    def take(self, places: Array) -> "Batch":
        """The sightings at these ascending places."""
        taken: Document = {name: column[places] for name, column in self._columns().items()}
        if self.visits is not None:
            moved = np.full(len(self), -1)
            moved[places] = np.arange(len(places))
            visits = np.column_stack([self.visits[:, :PLACE], moved[self.visits[:, PLACE]]])
            taken["visits"] = visits[visits[:, PLACE] >= 0]
        return dataclasses.replace(self, offsets=np.searchsorted(places, self.offsets), **taken)

    def slices(self, most: int) -> Iterator["Batch"]:
        """Its sightings in equal parts, which share its memory. They leave out the visits."""
        if len(self) <= most:
            yield self
            return
        size = math.ceil(len(self) / math.ceil(len(self) / most))
        for start in range(0, len(self), size):
            part: Document = {name: column[start : start + size] for name, column in self._columns().items()}
            yield dataclasses.replace(
                self, offsets=(self.offsets - start).clip(0, size), visits=None, shifts=None, **part
            )

    def _columns(self) -> dict[str, Array]:
        return {name: column for name in _PER_ID if (column := getattr(self, name)) is not None}


EMPTY = Batch([], np.zeros(1, np.int64), np.empty(0, np.int64), np.empty(0, np.int64), NO_SPANS)


def parse_batch(fields: Document, max_gap: int) -> Batch:
    """Check the fields of POST /batches, and `inverse_indices` beside them. `max_gap` is `Settings.max_gap`."""
    keys, values = check_keys(fields["keys"]), columns.ids(fields["values"], "values")
    rows = _Rows(keys, len(values), fields)
    if (weights := fields.get("weights")) is not None:
        _sized(columns.numbers(weights, "weights"), "weights", len(values))
    per_id: Document = {"values": values}
    per_sample: Document = {}
    timestamps, by_sample = fields.get("timestamps"), fields.get("sample_timestamps")
    if (timestamps is None) == (by_sample is None) and (len(values) or by_sample is not None):
        raise InvalidInput("give either timestamps (one per value, or one number) or sample_timestamps")
    if by_sample is not None:
        per_sample["timestamps"] = columns.times(by_sample, "sample_timestamps")
    elif isinstance(timestamps, int | float) or getattr(timestamps, "shape", None) == ():
        one = timestamps.reshape(1) if isinstance(timestamps, np.ndarray | np.generic) else [timestamps]
        per_id["timestamps"] = np.full(len(values), columns.times(one, "timestamps")[0])
    else:
        given = columns.times([] if timestamps is None else timestamps, "timestamps")
        per_id["timestamps"] = _sized(given, "timestamps", len(values))
    if (counts := fields.get("counts")) is not None:
        per_id["counts"] = _sized(columns.integers(counts, "counts", low=0, high=MAX_COUNT), "counts", len(values))
    for name in ("value_shows", "value_clicks"):
        if fields.get(name) is not None:
            per_id[name] = _sized(columns.reals(fields[name], name), name, len(values))
    if fields.get("clicks") is not None:
        if "value_clicks" in per_id:
            raise InvalidInput("give either clicks (one per sample) or value_clicks, not both")
        per_sample["value_clicks"] = columns.reals(fields["clicks"], "clicks", high=1e6)
    offsets, per_id = rows.spread(per_id, per_sample)
    base = fields.get("time_base") or 0
    spans, traffic = _timing(fields, per_id, offsets, base, max_gap)
    sampled = _sampled(fields.get("visits"), fields.get("shifts"), len(keys), len(per_id["values"]), spans)
    return Batch(keys, offsets, spans=spans, time_base=base, traffic=traffic, **per_id, **sampled)


def batch_of(keys: list[str], offsets: Array, values: Array, timestamps: Array, max_gap: int) -> Batch:
    """The batch of int64 columns that are known to fit together."""
    spans, traffic = _timing({}, {"values": values, "timestamps": timestamps}, offsets, 0, max_gap)
    return Batch(check_keys(keys), offsets, values, timestamps, spans, traffic=traffic)


def check_keys(keys: Sequence[Any]) -> list[str]:
    if len(keys) > MAX_KEYS:
        raise TooLarge(f"keys has {len(keys):,} entries; the limit is {MAX_KEYS:,}")
    for key in keys:
        if not isinstance(key, str) or len(key) > MAX_NAME:
            raise InvalidInput(f"keys holds {key!r:.60}; a key is text of up to {MAX_NAME} characters")
    return list(keys)


def parse_spans(given: object) -> Array:
    pairs = given.ravel() if isinstance(given, np.ndarray) else given
    flat = columns.ids(pairs, "spans")
    if len(flat) % 2 or len(flat) > 2 * MAX_SPANS or (flat[1:] < flat[:-1]).any():
        raise InvalidInput(f"spans must hold up to {MAX_SPANS} pairs of first and last time, in ascending order")
    return flat.reshape(-1, 2)


def _timing(fields: Document, per_id: Document, offsets: Array, base: int, max_gap: int) -> tuple[Array, Traffic]:
    """The batch's spans and traffic. A combined batch brings its own, as its timestamps no longer tell."""
    timestamps, keys, given = per_id["timestamps"], len(offsets) - 1, fields.get("spans")
    summed = given is not None and fields.get("histogram") is not None
    if summed or base:
        ends = spans_of(timestamps, 2**64)
        if len(ends) and not INT64_MIN <= int(ends[0, 0]) + base <= int(ends[0, 1]) + base <= INT64_MAX:
            raise InvalidInput(f"time_base is {base}, which puts timestamps outside int64")
    if summed:
        spans = union([parse_spans(given), (ends + base).reshape(-1, 1).repeat(2, axis=1)])
        return spans, parse_traffic(
            fields["histogram"], fields.get("coverage"), keys, int(spans[-1, 1]) if len(spans) else None
        )
    traffic = traffic_of(
        columns.widened(base, timestamps) if base else timestamps, offsets, per_id.get("counts"), max_gap
    )
    spans = traffic.histogram[:, :COUNT]
    if padded := _padding_only(per_id["values"], offsets):
        traffic = traffic._replace(coverage=traffic.coverage[~np.isin(traffic.coverage[:, KEY], padded)])
    if given is None:
        return spans, traffic
    return union([covered := parse_spans(given), spans]), added([traffic, assumed(covered, keys, 0)], keys, max_gap)


def _sampled(visits: object, shifts: object, keys: int, values: int, spans: Array) -> Document:
    if visits is None and shifts is None:
        return {}
    if visits is None or shifts is None:
        raise InvalidInput("visits and shifts go together; give both or neither")
    flat = columns.ids(visits.ravel() if isinstance(visits, np.ndarray) else visits, "visits")
    each = columns.integers(shifts, "shifts", low=0, high=63)
    if len(flat) % 3 or len(each) != keys:
        raise InvalidInput(f"visits must come in threes, and shifts needs one entry for each of the {keys} keys")
    starts, ends, places = (rows := flat.reshape(-1, 3)).T
    if len(rows) and (
        not values or ((starts > ends) | (ends > spans[-1, 1]) | (places.view(np.uint64) >= values)).any()
    ):
        raise InvalidInput("each of visits must be a first and a last time within spans, and the place of a value")
    return {"visits": rows, "shifts": each}


def _padding_only(values: Array, offsets: Array) -> list[int]:
    """The keys whose many values are all 0 or -1, as a stalled pipeline's are. They keep no table ageing."""
    if len(values) < _LEAST_PADDING:
        return []
    firsts = values.take(offsets[:-1], mode="clip")
    suspects = np.flatnonzero(((firsts + 1).view(np.uint64) <= 1) & (np.diff(offsets) >= _LEAST_PADDING)).tolist()
    return [key for key in suspects if ((values[offsets[key] : offsets[key + 1]] + 1).view(np.uint64) <= 1).all()]


def _sized(column: Any, field: str, values: int) -> Any:
    if len(column) != values:
        raise InvalidInput(f"{field} has {len(column)} entries, but there are {values} values")
    return column


class _Rows:
    """The jagged layout: each key has `stride` rows, and each row has `length` values."""

    def __init__(self, keys: list[str], values: int, fields: Document) -> None:
        self.lengths = _lengths(fields.get("lengths"), fields.get("offsets"), values)
        self.strides = _strides(fields.get("stride_per_key"), len(keys), len(self.lengths))
        self.firsts = np.append(0, self.strides.cumsum())
        self.inverse: Any = fields.get("inverse_indices")

    def spread(self, per_id: Document, per_sample: Document) -> tuple[Array, Document]:
        """The offset of each key, and every column with one entry per sighting."""
        starts = np.concatenate([[0], self.lengths.cumsum(dtype=np.int64)])
        if self.inverse is not None:
            return self._undo_deduplication(starts, per_id, per_sample)
        for name, column in per_sample.items():
            if (self.strides == len(column)).all():
                column = np.tile(column, len(self.strides))
            elif len(column) != len(self.lengths):
                raise self._miscounted(name, len(column), sorted(set(self.strides.tolist())))
            per_id[name] = column.repeat(self.lengths)
        return starts[self.firsts], per_id

    def _undo_deduplication(self, starts: Array, per_id: Document, per_sample: Document) -> tuple[Array, Document]:
        """Repeat each row once for every sample that uses it. A row that none uses counts once, as of the newest."""
        inverse = self.inverse
        if inverse.ndim != 2 or len(inverse) != len(self.strides) or inverse.dtype.kind not in "iu":
            raise InvalidInput(f"inverse_indices has shape {list(inverse.shape)}; it needs a row of integers per key")
        if ((inverse < 0) | (inverse >= self.strides[:, None])).any():
            raise InvalidInput("inverse_indices points outside its key's rows")
        used = (inverse + self.firsts[:-1, None]).ravel()
        rows = np.append(used, np.flatnonzero(np.bincount(used, minlength=len(self.lengths)) == 0))
        order = rows.argsort(kind="stable")
        lengths = self.lengths[rows[order]]
        ends = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
        places = np.arange(ends[-1]) + (starts[rows[order]] - ends[:-1]).repeat(lengths)
        per_id = {name: column[places] for name, column in per_id.items()}
        for name, column in per_sample.items():
            if len(column) != inverse.shape[1] or (len(rows) and not len(column)):
                raise self._miscounted(name, len(column), [inverse.shape[1]])
            unused = np.full(len(rows) - len(used), column.max() if name == "timestamps" and len(column) else 0)
            per_id[name] = np.append(np.tile(column, len(inverse)), unused)[order].repeat(lengths)
        return ends[np.searchsorted(rows[order], self.firsts)], per_id

    @staticmethod
    def _miscounted(name: str, entries: int, samples: list[int]) -> InvalidInput:
        field = "sample_timestamps" if name == "timestamps" else "clicks"
        return InvalidInput(
            f"{field} has {entries} entries, but the keys have {' or '.join(map(str, samples[:5]))} samples"
        )


def _lengths(lengths: object, offsets: object, values: int) -> Array:
    if offsets is not None:
        bounds = columns.integers(offsets, "offsets", low=0).astype(np.int64, copy=False)
        steps = np.diff(bounds)
        if not len(bounds) or bounds[0] != 0 or (steps < 0).any():
            raise InvalidInput("offsets must start at 0 and never decrease")
        if bounds[-1] != values:
            raise InvalidInput(f"offsets end at {bounds[-1]}, but there are {values} values")
        if lengths is not None and not np.array_equal(columns.integers(lengths, "lengths"), steps):
            raise InvalidInput("lengths and offsets disagree; give one of them")
        return steps
    if lengths is None:
        raise InvalidInput("give lengths or offsets, to say which values belong to which key")
    steps = columns.integers(lengths, "lengths", low=0, high=2**31 - 1)
    if (total := int(steps.sum(dtype=np.int64))) != values:
        raise InvalidInput(f"lengths sum to {total}, but there are {values} values")
    return steps


def _strides(given: object, keys: int, rows: int) -> Array:
    if given is None:
        if rows % keys if keys else rows:
            raise InvalidInput(
                f"lengths has {rows} entries, which {keys} keys cannot share equally; "
                "give each key one length per sample, or give stride_per_key"
            )
        return np.full(keys, rows // max(keys, 1))
    strides = columns.integers(given, "stride_per_key", low=0, high=2**31 - 1).astype(np.int64)
    if len(strides) != keys:
        raise InvalidInput(f"stride_per_key has {len(strides)} entries, but there are {keys} keys")
    if strides.sum() != rows:
        raise InvalidInput(f"stride_per_key sums to {strides.sum()}, but lengths has {rows} entries")
    return strides
