"""Copies between a model's device and the host, where its id maps are.

Reading a tensor waits for all that its device has queued. So the integers among a forward pass's arguments are fetched
together when it begins, and lookups of those, or of views of them, share one wait. Writing never waits.
"""

import threading
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from lastseen._embeddings.passes import check_uncaptured, is_capturing
from lastseen_core.columns import Array

_DEPTH = 4


class _Fetched(NamedTuple):
    """A tensor on a device, and its copy on the host."""

    source: Tensor
    version: int
    copy: Tensor

    def part(self, view: Tensor) -> Tensor | None:
        """The copy of a view of the source, unless either has changed since."""
        source = self.source
        if view.is_inference() or not (view._version == source._version == self.version):
            return None
        if view is source:
            return self.copy
        start = int(view.storage_offset() - source.storage_offset())
        last = start + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
        inside = source.is_contiguous() and view.dtype == source.dtype and 0 <= start <= last < source.numel()
        return self.copy.as_strided(view.shape, view.stride(), start) if inside else None


class _Pass(threading.local):
    """What has been fetched for this thread's forward pass, by the address of its storage."""

    def __init__(self) -> None:
        self.module: object = None
        self.inner: Container[object] = ()
        self.fetched: dict[int, list[_Fetched]] = {}
        self.under_way: list[torch.cuda.Event] = []


_pass = _Pass()


def begin_pass(inner: Container[object], module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook. The `inner` modules join the pass, and add the arguments that were computed on the way.

    Any other begins afresh, since an interrupt skips the hook that ends a pass.
    """
    if module not in _pass.inner:
        end_pass(_pass.module)
        _pass.module, _pass.inner = module, inner
    devices = set()
    for given in arguments([args, kwargs]):
        for tensor in [given] if isinstance(given, Tensor) else [given.values(), getattr(given, "timestamps", None)]:
            if _holds_ids(tensor) and _copy_of(tensor) is None and not is_capturing(tensor.device):
                copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
                fetched = _Fetched(tensor, tensor._version, copy.copy_(tensor, non_blocking=True))
                _pass.fetched.setdefault(tensor.untyped_storage().data_ptr(), []).append(fetched)
                devices.add(tensor.device)
    _pass.under_way += [torch.cuda.current_stream(device).record_event() for device in devices]


def end_pass(module: object, *_: object) -> None:
    """A forward hook. After it the caller may refill its tensors in ways that torch does not count."""
    if _pass.module is module:
        _pass.module, _pass.inner, _pass.fetched, _pass.under_way = None, (), {}, []


def arguments(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The tensors and the jagged tensors in a batch, however it is nested."""
    if isinstance(value, Tensor) or all(callable(getattr(value, name, None)) for name in ("lengths", "values")):
        yield value
    elif depth and (isinstance(value, Mapping | list | tuple) or hasattr(value, "__dataclass_fields__")):
        items = (
            value
            if isinstance(value, list | tuple)
            else value.values()
            if isinstance(value, Mapping)
            else [getattr(value, field) for field in value.__dataclass_fields__]
        )
        for item in items:
            yield from arguments(item, depth - 1)


def read(tensor: Tensor) -> Array:
    """A tensor's values on the host. They may share its memory."""
    if not tensor.is_cpu:
        check_uncaptured(tensor.device)
        if (copy := _copy_of(tensor)) is not None:
            while _pass.under_way:
                _pass.under_way.pop().synchronize()
            return copy.numpy()
    return tensor.numpy(force=True)


def host(ids: Tensor) -> Array:
    """Integer ids as the kernels take them: flat and int64. They may share the tensor's memory."""
    return np.ascontiguousarray(read(ids), np.int64).reshape(-1)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on this device. From ordinary memory, CUDA may wait for the device before it copies."""
    if tensor.device == device:
        return tensor
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    check_uncaptured(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def _holds_ids(value: Any) -> TypeGuard[Tensor]:
    is_plain = type(value) is Tensor and value.is_cuda and value.layout == torch.strided and not value.is_nested
    return is_plain and value.dtype in (torch.int64, torch.int32) and not value.is_inference()


def _copy_of(view: Tensor) -> Tensor | None:
    if not _pass.fetched or type(view) is not Tensor:
        return None
    candidates = _pass.fetched.get(view.untyped_storage().data_ptr(), ())
    return next((copy for each in candidates if (copy := each.part(view)) is not None), None)
