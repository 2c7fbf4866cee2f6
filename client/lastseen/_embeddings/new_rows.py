"""The weights that a reused row starts with.

They are the same on every replica and device, whatever their seeds, and drawn from nobody's random stream. Unless the
table has a function of its own, they are normal and spread like its typical weights, since nothing records how it was
initialised. The spread is measured where the weights are: reading it from a device would wait.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastseen._embeddings.transfers import upload
from lastseen_core.columns import Array
from lastseen_core.index.intrinsics import AHEAD, kernel, prefetch

Init = Callable[[Tensor], object]
"""Fills a tensor of new rows in place, as the functions of `torch.nn.init` do."""

_SAMPLED_WEIGHTS, _DRAWN = 512, 1 << 18
_SPREAD_PER_MEDIAN = np.float32(1 / 0.6745)
_INFINITY = 0x7F800000
_u = np.uint64


def write_new_rows(weight: Tensor, lines: Tensor, seed: int, fill: Init | None) -> None:
    """`lines` are on the weight's device."""
    height, width = weight.shape
    shape, step = (lines.numel(), width), max(min(height * width // _SAMPLED_WEIGHTS, height // 16), 1)
    if fill is not None:
        fresh = torch.empty(shape, device="cpu")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            fill(fresh)
        fresh = upload(fresh, weight.device)
    elif weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous():
        return _write_spread(weight.numpy(), lines.numpy(), _normal(shape, seed), step)
    else:
        sizes = weight[::step].float().abs().flatten().nan_to_num_(0, 0).sort().values
        fresh = _normal_on(weight.device, shape, seed) * sizes[(len(sizes) - 1) // 2]
    weight.index_copy_(0, lines, fresh.to(weight.dtype))


def _normal(shape: tuple[int, int], seed: int) -> Array:
    """Normal values whose median size is 1. A few are a stretch of those drawn once, since drawing is slow."""
    if (stretch := _stretch(shape, seed)) is None:
        return np.random.default_rng(seed).standard_normal(shape, np.float32) * _SPREAD_PER_MEDIAN
    return _drawn()[stretch].reshape(shape)


def _normal_on(device: torch.device, shape: tuple[int, int], seed: int) -> Tensor:
    if device.type != "cuda" or (stretch := _stretch(shape, seed)) is None:
        return upload(torch.from_numpy(_normal(shape, seed)), device)
    return _drawn_for(torch.cuda.current_stream(device))[stretch].view(shape)


def _stretch(shape: tuple[int, int], seed: int) -> slice | None:
    size = shape[0] * shape[1]
    return None if size > _DRAWN // 2 else slice(start := seed % (_DRAWN - size), start + size)


@functools.cache
def _drawn() -> Array:
    return np.random.default_rng(0).standard_normal(_DRAWN, np.float32) * _SPREAD_PER_MEDIAN


@functools.cache
def _drawn_for(stream: torch.cuda.Stream) -> Tensor:
    """Each stream has a copy of its own, since another's may not have arrived yet."""
    return upload(torch.from_numpy(_drawn()), stream.device)


@kernel
def _write_spread(weight: Any, lines: Any, normal: Any, step: int) -> None:
    """The same as with tensors, in one call. Sizes compare as their bits do, so it finds the median's."""
    width = weight.shape[1]
    for line in lines[:AHEAD]:
        prefetch(weight, line * width)
    sizes: Any = np.empty(((len(weight) - 1) // step + 1) * width, np.int32)
    for line in range(len(sizes) // width):
        for column in range(width):
            bits = np.float32(weight[_u(line * step), _u(column)]).view(np.int32) & 0x7FFFFFFF
            sizes[_u(line * width + column)] = bits * (bits < _INFINITY)
    median = 0
    for bit in range(30, -1, -1):
        trial, below = np.int32(median | 1 << bit), 0
        for at in range(_u(len(sizes))):
            below += sizes[at] < trial
        median |= (below <= (len(sizes) - 1) // 2) << bit
    spread = np.int32(median).view(np.float32)
    for at in range(len(lines)):
        prefetch(weight, lines[_u(min(at + AHEAD, len(lines) - 1))] * width)
        for column in range(_u(width)):
            weight[_u(lines[at]), column] = normal[_u(at), column] * spread
