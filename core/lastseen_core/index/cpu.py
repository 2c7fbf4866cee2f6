"""The CPU index: memory and growth around the Numba kernels."""

import contextlib
import functools
import mmap
import threading
from collections.abc import Callable, Sized
from concurrent.futures import Future
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from lastseen_core.columns import Array
from lastseen_core.errors import TooLarge
from lastseen_core.index import cpu_kernels as kernels
from lastseen_core.index.base import Index, Keys
from lastseen_core.index.intrinsics import LANES

# The map stays between 0.6 and 0.9 full: 4.7 to 7.1 bytes an id, beside the record's 24.
_MAX_LOAD = 0.9
_GROWTH = 1.5
_MAX_ROWS = 2**32 - 2
_CORES = numba.config.NUMBA_NUM_THREADS
_TWO_CORES_FROM = 1 << 15
_HUGE_PAGE, _ROWS_IN_A_PAGE = 2 << 20, 128
_NONE = np.empty(0, np.int64)


def pages(count: int, dtype: type[np.generic]) -> Array:
    """Zeros that take memory only once written, in huge pages where there are any, and go back to the system."""
    size = count * np.dtype(dtype).itemsize
    slack = _HUGE_PAGE * (2 * size >= _HUGE_PAGE)  # so that it can start and end on a huge page's edge
    memory = mmap.mmap(-1, max(size + 2 * slack, 1), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE if slack else 0
    return np.frombuffer(memory, dtype, count, start)


def _padded(ids: Sized) -> Array:
    return np.empty(len(ids) + kernels.PADDING, np.int64)


def _arrays(keys: Keys) -> tuple[Array, Array, Array]:
    return keys.tables.numpy(), keys.offsets.numpy(), keys.ids.numpy()


def _side_by_side(own: Callable[[], Any], other: Callable[[], Any]) -> tuple[Any, Any]:
    """Both results. The thread is new each time, since a pool's would not survive a fork, nor start during exit."""
    theirs: Future[Any] = Future()

    def run() -> None:
        try:
            theirs.set_result(other())
        except BaseException as error:
            theirs.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        ours = own()
    finally:
        thread.join()
    return ours, theirs.result()


class _Sightings(NamedTuple):
    """A merge's arguments as the kernel takes them."""

    tables: Array
    offsets: Array
    ids: Array
    times: Array
    each: Array
    every: int
    gains: Array = np.empty(0)
    half_lives: Array = np.empty(0)

    @classmethod
    def of(cls, keys: Keys, timestamps: Tensor | None, counts: Tensor | int) -> "_Sightings":
        each, every = (_NONE, counts) if isinstance(counts, int) else (counts.numpy(), 0)
        return cls(*_arrays(keys), _NONE if timestamps is None else timestamps.numpy(), each, every)

    def take(self, places: Array | slice, offsets: Array) -> "_Sightings":
        ids, times, each, gains = (c[places] if len(c) else c for c in (self.ids, self.times, self.each, self.gains))
        return _Sightings(self.tables, offsets, ids, times, each, self.every, gains, self.half_lives)

    def halves(self) -> "tuple[_Sightings, _Sightings] | None":
        """Two parts that share no table, and so no record, if they can be about equal."""
        run = int(np.abs(2 * self.offsets - len(self.ids)).argmin())
        cut = self.offsets[run]
        if 4 * min(cut, len(self.ids) - cut) < len(self.ids) or np.isin(self.tables[:run], self.tables[run:]).any():
            return None
        return self.take(slice(cut), self.offsets.clip(max=cut)), self.take(
            slice(cut, None), (self.offsets - cut).clip(0)
        )


class CpuIndex(Index):
    """The index on the CPU: a bucketed hash table, which Numba kernels search and update."""

    name = "numba"

    def __init__(self, device: torch.device | str = "cpu", *, seed: int = 0, width: int = 3) -> None:
        super().__init__(device, seed=seed, width=width)
        self._limit, self._new_share = 0, 1 / 2
        self.reserve(1024)

    def merge(self, keys: Keys, timestamps: Tensor | None, counts: Tensor | int) -> Tensor:
        return self._merge_any(_Sightings.of(keys, timestamps, counts))

    def merge_scored(
        self, keys: Keys, timestamps: Tensor, counts: Tensor | int, gains: Tensor, half_lives: Tensor
    ) -> Tensor:
        given = _Sightings.of(keys, timestamps, counts)
        return self._merge_any(given._replace(gains=gains.numpy(), half_lives=half_lives.numpy()))

    def find(self, keys: Keys) -> Tensor:
        rows = _padded(keys.ids)
        kernels.find(*self._map(), *self._hashed(*_arrays(keys)), rows)
        return torch.from_numpy(rows[: len(keys.ids)])

    def reserve(self, ids: int) -> None:
        if ids <= self._limit:
            return
        if ids > _MAX_ROWS:
            raise TooLarge(f"one partition cannot make room for {ids:,} ids; give the model more partitions")
        if ids > len(self._rows):
            self._extend(ids + min(7 * ids, max(ids, 1 << 26)))  # untouched pages are free, and fewer moves are quicker
        self._buckets = pages((int(ids / (kernels.ENTRIES * _MAX_LOAD)) + 1) * LANES, np.uint32)
        self._limit, self._mask = ids, (1 << ids.bit_length()) - 1
        kernels.rebuild(self.seed, self._buckets, self._mask, self.records.numpy())

    def remove(self, rows: Tensor) -> None:
        """Forget these rows, in order, so that this and their reuse walk through memory instead of jumping."""
        own = rows.numpy()
        super().remove(torch.from_numpy((own if (own[1:] > own[:-1]).all() else np.sort(own))[::-1].copy()))

    def older(self, cutoffs: Tensor) -> Tensor:
        rows = pages(self._top, np.int64)
        return torch.from_numpy(rows[: kernels.older(self.records.numpy(), cutoffs.numpy(), rows)])

    def histogram(self, edges: Tensor, tables: int) -> Tensor:
        counts = np.zeros((tables, len(edges) + 1), np.int64)
        kernels.histogram(self.records.numpy(), edges.numpy(), counts)
        return torch.from_numpy(counts)

    def _map(self) -> tuple[Any, int, Any]:
        return self._buckets, self._mask, self._rows.numpy()

    def _merge(self, given: _Sightings, *, insert: bool = True) -> Array:
        runs, rows, done = self._hashed(given.tables, given.offsets, given.ids), _padded(given.ids), 0
        values: tuple[Any, Any, int, Any, Any] = given.times, given.each, given.every, given.gains, given.half_lives
        if not insert:
            kernels.merge(*self._map(), 0, -1, _NONE, _NONE, *runs, *values, rows, 0)
            return rows[: len(given.ids)]
        while True:
            room: tuple[int, int, Any, Any] = (self._top, self._limit, self._free.numpy(), self.sizes.numpy())
            done, self._top, spare = kernels.merge(*self._map(), *room, *runs, *values, rows, done)
            if spare < len(self._free):
                self._free = self._free[:spare] if spare else self._free.new_empty(0)
            if done == len(given.ids):
                return rows[:done]
            self.reserve(int(self._limit * _GROWTH))

    def _merge_any(self, given: _Sightings) -> Tensor:
        """A large batch gets a second core, if it is likely to be nearly all known or mostly new, as the last was."""
        before, size = len(self), len(given.ids)
        two_cores = size >= _TWO_CORES_FROM and _CORES > 1
        if two_cores and self._new_share < 1 / 16 and (halves := given.halves()):
            rows = self._merge_halves(given, *halves)
        elif two_cores and self._new_share > 1 / 2 and not len(self._free):
            # Getting pages from the system takes as long as filling them, so the next batch's are touched meanwhile.
            coming = self._rows.numpy()[self._top + size : self._top + 2 * size : _ROWS_IN_A_PAGE]
            rows = _side_by_side(lambda: self._merge(given), lambda: np.copyto(coming, 0))[0]
        else:
            rows = self._merge(given)
        self._new_share = (len(self) - before) / max(size, 1)
        return torch.from_numpy(rows)

    def _merge_halves(self, given: _Sightings, *halves: _Sightings) -> Array:
        """One core can wait for only so many cache misses at once. New ids change the map, so they go last, alone."""
        rows = np.concatenate(_side_by_side(*(functools.partial(self._merge, half, insert=False) for half in halves)))
        if len(new := np.flatnonzero(rows < 0)):
            rows[new] = self._merge(given.take(new, new.searchsorted(given.offsets)))
        return rows

    def _hashed(self, tables: Array, offsets: Array, ids: Array) -> tuple[Any, Any, Any, Any]:
        runs = tables, offsets, ids, _padded(ids)
        kernels.hash_keys(self.seed, *runs)
        return runs

    def _release(self, rows: Tensor) -> None:
        kernels.remove(self.seed, *self._map(), self.sizes.numpy(), rows.numpy())

    def _map_bytes(self) -> int:
        return self._buckets.nbytes

    def _allocate(self, rows: int) -> Tensor:
        return torch.from_numpy(pages(rows * self.width, np.int64).reshape(rows, self.width))
