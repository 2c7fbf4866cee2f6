"""The GPU index: memory and growth around the Triton kernels.

A merge does not wait for the GPU. It first makes room for the case that every id is new, so the kernels cannot run
out, and they count the rows that they hand out in device memory. The host reads that count only when somebody asks
for the records or the length, or when its worst-case estimate says that the room may be used up.

Every method allocates all that it needs before it changes anything, so running out of memory changes nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lastseen_core.errors import TooLarge
from lastseen_core.index import gpu_kernels as kernels
from lastseen_core.index.base import Index, Keys
from lastseen_core.units import INT64_MAX

WARP = 32
_SLOTS_PER_ROW = 2
_MAX_LOAD = 0.625  # of ids and tombstones together; ids alone stay under a half
_GROWTH = 1.5
_MAX_ROWS = 2**31 - 1  # so that a slot's number fits in 32 bits
_HISTOGRAM_CELLS = 1 << 18


class OutOfGpuMemory(torch.OutOfMemoryError):
    """The error for a GPU that has no memory left for an index operation.

    The index is as it was, but what called it may be half done. So this is no `Unavailable`, which invites a retry.
    """


class TritonIndex(Index):
    """The index on a GPU: a hash table with linear probing, which Triton kernels search and update."""

    name = "triton"
    launch_size = 1 << 22
    lanes = 4 * WARP

    def __init__(self, device: torch.device | str = "cuda", *, seed: int = 0, width: int = 3) -> None:
        self._unread = 0  # ids merged since `_allocated` was last read
        self._tombstones = 0  # at most: a new id may have taken one
        super().__init__(device, seed=seed, width=width)
        self._allocated = self.sizes.new_zeros(1)
        self._slots = self.sizes.new_zeros(_SLOTS_PER_ROW)

    @property
    def _top(self) -> int:
        self._synchronize()
        return self._known_top

    @_top.setter
    def _top(self, top: int) -> None:
        self._known_top = top

    @property
    def _free(self) -> Tensor:
        self._synchronize()
        return self._known_free

    @_free.setter
    def _free(self, free: Tensor) -> None:
        self._known_free = free

    def merge(self, keys: Keys, timestamps: Tensor | None, counts: Tensor | int) -> Tensor:
        ids, length = keys.ids, len(keys.ids)
        with self._on_device():
            rows, owners, claims = (torch.empty_like(ids) for _ in range(3))
            sightings = _sightings(ids, timestamps, counts)
            self._make_room(length)
            supply = (self._allocated, self._known_free, len(self._known_free), self._known_top)
            self._find(keys, rows, sightings)
            self._launch(kernels.claim, length, *self._map(), ids, rows, owners, claims, *supply, self.sizes)
            self._unread += length
            self._launch(kernels.publish, length, self._slots, self._rows, self.width, rows, owners, claims, *sightings)
        return rows

    def find(self, keys: Keys) -> Tensor:
        with self._on_device():
            rows = torch.empty_like(keys.ids)
            self._find(keys, rows, _sightings(keys.ids, None, 0))
            return rows.clamp_(min=-1)

    def reserve(self, ids: int) -> None:
        if ids <= len(self._rows):
            return
        if ids > _MAX_ROWS:
            raise TooLarge(f"one partition cannot make room for {ids:,} ids on a GPU; give the model more partitions")
        with self._on_device():
            slots = self._slots.new_empty(ids * _SLOTS_PER_ROW)
            self._extend(ids)
            self._slots = slots
            self._rebuild()

    def remove(self, rows: Tensor) -> None:
        with self._on_device():
            rows = rows.contiguous()
            free = torch.cat([self._free, rows])
            self._release(rows)
            self._free = free

    def older(self, cutoffs: Tensor) -> Tensor:
        with self._on_device():
            flags = self._rows.new_empty(self._top, dtype=torch.int8)
            self._launch(kernels.older, self._top, self._rows, self.width, cutoffs.contiguous(), flags)
            return flags.nonzero().flatten()

    def histogram(self, edges: Tensor, tables: int) -> Tensor:
        buckets = len(edges) + 1
        copies = 1 << (_HISTOGRAM_CELLS // max(tables * buckets, 256)).bit_length()
        with self._on_device():
            counts = self._rows.new_zeros((copies, tables, buckets))
            cells = (edges.contiguous(), buckets, counts, tables, copies)
            self._launch(kernels.histogram, self._top, self._rows, self.width, *cells)
            return counts.sum(0)

    def _release(self, rows: Tensor) -> None:
        self._launch(kernels.remove, len(rows), *self._map(), rows, self.sizes)
        self._tombstones += len(rows)

    def _map_bytes(self) -> int:
        """The bytes of the map and of the spare rows.

        Unlike the CPU's untouched pages, rows that were never used take memory here.
        """
        return self._slots.nbytes + self._rows[self._top :].nbytes

    def _map(self) -> tuple[Tensor, int, int, Tensor, int]:
        return self._slots, len(self._slots), self.seed & INT64_MAX, self._rows, self.width

    def _find(self, keys: Keys, rows: Tensor, sightings: tuple[Tensor | int, ...]) -> None:
        runs = (keys.tables, keys.offsets, len(keys.tables), keys.ids)
        self._launch(kernels.find, len(rows), *self._map(), *runs, rows, *sightings)

    def _synchronize(self) -> None:
        """Wait for the merges so far, and learn which rows they took."""
        if self._unread:
            allocated, spare = int(self._allocated), len(self._known_free)
            self._allocated.zero_()
            self._known_free = self._known_free[: max(spare - allocated, 0)]
            self._known_top += max(allocated - spare, 0)
            self._unread = 0

    def _fits(self, more: int) -> bool:
        ids = self._known_top - len(self._known_free) + self._unread + more
        return ids <= len(self._rows) and ids + self._tombstones <= len(self._slots) * _MAX_LOAD

    def _make_room(self, more: int) -> None:
        if self._fits(more):
            return
        ids = len(self) + more
        if ids > len(self._rows):
            self.reserve(max(ids, min(int(len(self._rows) * _GROWTH), _MAX_ROWS)))
        elif not self._fits(more):
            self._rebuild()

    def _rebuild(self) -> None:
        self._slots.zero_()
        self._launch(kernels.rebuild, self._top, *self._map())
        self._tombstones = 0

    def _launch(self, kernel: Any, length: int, *arguments: Tensor | int) -> None:
        if length:
            self._run(kernel, -(-length // self.lanes), length, *arguments)

    def _run(self, kernel: Any, blocks: int, *arguments: Tensor | int) -> None:
        kernel[(blocks,)](*arguments, LANES=self.lanes, num_warps=self.lanes // WARP)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Make the index's GPU the current one, and turn running out of memory into `OutOfGpuMemory`."""
        try:
            with torch.cuda.device_of(self.sizes):  # Triton launches on the current device, wherever the tensors are
                yield
        except torch.OutOfMemoryError as error:
            raise OutOfGpuMemory(
                f"{self.device} is out of memory with {len(self):,} ids in this partition; evict ids, free memory on "
                "the card, spread the model over more GPUs, or use the cpu device"
            ) from error


def _sightings(ids: Tensor, timestamps: Tensor | None, counts: Tensor | int) -> tuple[Tensor | int, ...]:
    """A merge's timestamps and counts, as the kernels take them.

    Each column and whether it is there, then the count of every id. `ids` stands in for an absent column.
    """
    times = (ids, 0) if timestamps is None else (timestamps.contiguous(), 1)
    return (*times, ids, 0, counts) if isinstance(counts, int) else (*times, counts.contiguous(), 1, 0)
