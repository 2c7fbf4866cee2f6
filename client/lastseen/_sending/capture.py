"""What `observe` does on the training thread: copy its arguments, and no more.

The copy lets the caller reuse its tensors at once. From an accelerator it is queued behind the work that made them,
and only the sender waits for it. Reading the contents, and so most checking, also happens in the sender.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastseen._tensors.keyed import KeyedJaggedTensorWithTimestamp
from lastseen_core import columns
from lastseen_core.batch.sightings import Batch, batch_of, parse_batch
from lastseen_core.columns import Array
from lastseen_core.errors import InvalidInput
from lastseen_core.wire import Document


class CapturedBatch:
    """A copy of one `observe` call's arguments, which the sender later validates into a `Batch`."""

    def __init__(self, features: Any, timestamps: Any, sample_timestamps: Any, clicks: Any, step: int | None) -> None:
        """Copy the arguments.

        `step` is the time of every id when the model counts steps and the call gives no other.
        """
        self.nbytes = 0
        self._devices: set[torch.device] = set()
        if isinstance(clicks, Tensor) and clicks.dtype == torch.bfloat16:
            clicks = clicks.float()
        if timestamps is None and sample_timestamps is None:
            timestamps = _timestamps_of(features) if step is None else step
            if timestamps is None:
                raise InvalidInput(
                    "the features carry no timestamps; pass timestamps= or sample_timestamps=, "
                    'or create the model with unit="step"'
                )
        given = {"timestamps": timestamps, "sample_timestamps": sample_timestamps, "clicks": clicks}
        self._fields = {name: self._copy(value, name) for name, value in given.items()}
        self._layout: Callable[[], Document]
        if isinstance(features, Mapping):
            self._layout = functools.partial(
                _from_mapping, {key: self._copy_feature(ids) for key, ids in features.items()}
            )
        elif all(callable(getattr(features, name, None)) for name in ("keys", "values", "lengths")):
            self._layout = self._copy_keyed(
                features, by_sample=sample_timestamps is not None or clicks is not None
            ).copy
        else:
            kind = type(features).__name__
            raise InvalidInput(f"features is a {kind}; give a keyed jagged tensor, or a dict of id tensors by feature")
        self._events = {device: torch.accelerator.current_stream(device).record_event() for device in self._devices}

    def batch(self, max_gap: int) -> Batch:
        """Wait for the copies from any accelerator, then validate them."""
        for device, event in self._events.items():
            torch.accelerator.set_device_index(device)  # for this thread, or waiting could set up a context on card 0
            event.synchronize()
        fields = self._layout() | self._fields
        for name in "sample_timestamps", "clicks":
            if getattr(fields[name], "shape", ())[1:] == (1,):
                fields[name] = fields[name][:, 0]
        if (sizes := fields.pop("sizes", None)) is not None:
            fields["timestamps"] = _times_by_key(fields["timestamps"], sizes)
        if (inverse := fields.get("inverse_indices")) is not None:
            fields["inverse_indices"] = _rows_by_key(inverse[0], inverse[1], fields["keys"])
        return parse_batch(fields, max_gap)

    def _copy_keyed(self, features: Any, *, by_sample: bool) -> Document:
        fields = {"keys": list(features.keys()), "values": self._copy(features.values(), "values")}
        inverse = features.inverse_indices_or_none() if hasattr(features, "inverse_indices_or_none") else None
        if inverse is not None:
            fields["inverse_indices"] = list(inverse[0]), self._copy(inverse[1], "inverse_indices")
        elif isinstance(features, KeyedJaggedTensorWithTimestamp) and not by_sample and features.values().is_cpu:
            return fields | {"offsets": list(features.offset_per_key())}  # checked when it was made
        if hasattr(features, "variable_stride_per_key") and features.variable_stride_per_key():
            fields["stride_per_key"] = list(features.stride_per_key())
        if hasattr(features, "lengths_or_none") and features.lengths_or_none() is None:
            return fields | {"offsets": self._copy(features.offsets(), "offsets")}
        return fields | {"lengths": self._copy(features.lengths(), "lengths")}

    def _copy_feature(self, ids: Any) -> tuple[Any, Any]:
        """A feature's ids, and its lengths if it is jagged."""
        if callable(getattr(ids, "lengths", None)):
            lengths = ids.offsets().diff() if (given := ids.lengths()) is None else given  # torch.nested keeps none
            return self._copy(ids.values(), "values"), self._copy(lengths, "lengths")
        return np.asarray(self._copy(ids, "values")), None

    def _copy(self, value: Any, field: str) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            return {key: self._copy(item, field) for key, item in value.items()}
        try:
            if not isinstance(value, Tensor):
                array = np.array(value)
            elif value.is_cpu:
                array = value.numpy(force=True).copy()
            else:
                self._devices.add(value.device)
                array = value.detach().to("cpu", non_blocking=True).numpy()
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InvalidInput(f"{field} cannot be read as an array of exact numbers: {error}") from None
        self.nbytes += array.nbytes
        return array


class CapturedLookups:
    """The ids that a step has looked up, each with its table and its times. They are copies already."""

    def __init__(self, lookups: Sequence[tuple[str, Array, Array | int]], step: int | None) -> None:
        self._lookups, self._step = lookups, step
        self.nbytes = sum(ids.nbytes for _, ids, _ in lookups) * (1 + (step is None))

    def fields(self) -> Document:
        keys, ids = [table for table, _, _ in self._lookups], [own for _, own, _ in self._lookups]
        values = np.frombuffer(bytearray().join(own.data for own in ids), np.int64)  # NumPy frees the GIL each time
        each = (np.broadcast_to(at, own.shape) for _, own, at in self._lookups)
        times = _joined(list(each)) if self._step is None else np.full(len(values), self._step)
        return {"keys": keys, "values": values, "offsets": np.cumsum([0, *map(len, ids)]), "timestamps": times}

    def batch(self, max_gap: int) -> Batch:
        return batch_of(**self.fields(), max_gap=max_gap)


Capture = CapturedBatch | CapturedLookups


def _timestamps_of(features: Any) -> Any:
    if isinstance(features, Mapping):
        each = {key: _timestamps_of(ids) for key, ids in features.items()}
        return None if any(times is None for times in each.values()) else each
    timestamps = getattr(features, "timestamps", None)
    timestamps = timestamps() if callable(timestamps) else timestamps
    empty = callable(getattr(features, "lengths", None)) and not len(features.values())
    return [] if timestamps is None and empty else timestamps


def _from_mapping(features: dict[str, tuple[Any, Any]]) -> Document:
    """The batch fields for a dict of ids by feature. A plain tensor's first dimension is the sample."""
    values, lengths = {}, []
    for key, (ids, jagged) in features.items():
        values[key], samples = columns.ids(ids.reshape(-1), f"feature {key!r}"), len(np.atleast_1d(ids))
        if jagged is not None and (total := columns.integers(jagged, f"feature {key!r}: lengths").sum()) != ids.size:
            raise InvalidInput(f"feature {key!r}: lengths sum to {total}, but there are {ids.size} values")
        lengths.append(np.full(samples, ids.size // max(samples, 1)) if jagged is None else jagged)
    return {
        "keys": list(values),
        "sizes": {key: len(ids) for key, ids in values.items()},
        "values": _joined(list(values.values())),
        "lengths": _joined(lengths),
        "stride_per_key": list(map(len, lengths)),
    }


def _times_by_key(timestamps: Any, sizes: dict[str, int]) -> Any:
    """The timestamps for a dict of ids, feature after feature.

    They may be given as a dict of timestamps, one tensor that fits each feature, or one for all in a row.
    """
    if isinstance(timestamps, np.ndarray) and timestamps.ndim:
        if any(size != timestamps.size for size in sizes.values()):
            return timestamps.reshape(-1)
        timestamps = dict.fromkeys(sizes, timestamps)
    if not isinstance(timestamps, dict):
        return timestamps
    pieces = []
    for key, size in sizes.items():
        given, field = np.asarray(timestamps.get(key, [])), f"timestamps[{key!r}]"
        pieces.append(columns.times(given.reshape(-1) if given.ndim else given.repeat(size), field))
        if len(pieces[-1]) != size:
            raise InvalidInput(f"{field} has {len(pieces[-1])} entries, but that feature has {size} ids")
    return _joined(pieces)


def _rows_by_key(names: list[str], indices: Any, keys: list[str]) -> Any:
    rows = {name: row for row, name in enumerate(names)}
    if indices.shape[:1] != (len(names),) or not rows.keys() >= set(keys):
        raise InvalidInput("inverse_indices needs one row for each of its keys, and a key for each feature")
    return indices[[rows[key] for key in keys]]


def _joined(pieces: list[Any]) -> Any:
    return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.int64), *pieces])
