"""The CPU index: memory and growth around the Numba kernels."""

import contextlib
import mmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lastseen_core.errors import TooLarge
from lastseen_core.index import cpu_kernels as kernels
from lastseen_core.index.base import Index, Keys
from lastseen_core.index.intrinsics import LANES

# The map stays between 0.6 and 0.9 full: 4.7 to 7.1 bytes an id, beside the record's 24.
_MAX_LOAD = 0.9
_GROWTH = 1.5
_MAX_ROWS = 2**32 - 2
_NONE = np.empty(0, np.int64)


def _pages(count: int, dtype: type[np.generic]) -> NDArray[Any]:
    """Zeros that take memory only once written, in huge pages where there are any, and go back to the system."""
    memory = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count)


def _padded(keys: Keys) -> NDArray[np.int64]:
    return np.empty(len(keys.ids) + kernels.PADDING, np.int64)


class CpuIndex(Index):
    name = "numba"

    def __init__(self, device: torch.device | str = "cpu", *, seed: int = 0, width: int = 3) -> None:
        super().__init__(device, seed=seed, width=width)
        self._limit = 0
        self.reserve(1024)

    def merge(self, keys: Keys, timestamps: Tensor | None, counts: Tensor | int) -> Tensor:
        runs, rows = self._hashed(keys), _padded(keys)
        times = _NONE if timestamps is None else timestamps.numpy()
        each, every = (_NONE, counts) if isinstance(counts, int) else (counts.numpy(), 0)
        done = 0
        while True:
            room: tuple[int, int, Any, Any] = (self._top, self._limit, self._free.numpy(), self.sizes.numpy())
            done, self._top, spare = kernels.merge(*self._map(), *room, *runs, times, each, every, rows, done)
            if spare < len(self._free):
                self._free = self._free[:spare] if spare else self._free.new_empty(0)
            if done == len(keys.ids):
                return torch.from_numpy(rows[:done])
            self.reserve(int(self._limit * _GROWTH))

    def find(self, keys: Keys) -> Tensor:
        rows = _padded(keys)
        kernels.find(*self._map(), *self._hashed(keys), rows)
        return torch.from_numpy(rows[: len(keys.ids)])

    def reserve(self, ids: int) -> None:
        if ids <= self._limit:
            return
        if ids > _MAX_ROWS:
            raise TooLarge(f"one partition cannot make room for {ids:,} ids; give the model more partitions")
        if ids > len(self._rows):
            self._extend(ids + min(7 * ids, max(ids, 1 << 26)))  # untouched pages are free, and fewer moves are quicker
        self._buckets = _pages((int(ids / (kernels.ENTRIES * _MAX_LOAD)) + 1) * LANES, np.uint32)
        self._limit, self._mask = ids, (1 << ids.bit_length()) - 1
        kernels.rebuild(self.seed, self._buckets, self._mask, self.records.numpy())

    def older(self, cutoffs: Tensor) -> Tensor:
        rows = _pages(self._top, np.int64)
        return torch.from_numpy(rows[: kernels.older(self.records.numpy(), cutoffs.numpy(), rows)])

    def histogram(self, edges: Tensor, tables: int) -> Tensor:
        counts = np.zeros((tables, len(edges) + 1), np.int64)
        kernels.histogram(self.records.numpy(), edges.numpy(), counts)
        return torch.from_numpy(counts)

    def _map(self) -> tuple[Any, int, Any]:
        return self._buckets, self._mask, self._rows.numpy()

    def _hashed(self, keys: Keys) -> tuple[Any, Any, Any, Any]:
        runs = keys.tables.numpy(), keys.offsets.numpy(), keys.ids.numpy(), _padded(keys)
        kernels.hash_keys(self.seed, *runs)
        return runs

    def _unmap(self, rows: Tensor) -> None:
        kernels.unmap(self.seed, *self._map(), rows.contiguous().numpy())

    def _map_bytes(self) -> int:
        return self._buckets.nbytes

    def _allocate(self, rows: int) -> Tensor:
        return torch.from_numpy(_pages(rows * self.width, np.int64).reshape(rows, self.width))
