"""The id index, and the choice of kernels for a device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lastseen_core.errors import InvalidInput
from lastseen_core.index.base import Index
from lastseen_core.index.cpu import CpuIndex
from lastseen_core.index.plain import PlainIndex


@dataclass(frozen=True)
class Kernels:
    """A kind of index on a device."""

    kind: Callable[..., Index]
    device: torch.device
    name: str

    def index(self, *, seed: int, width: int = 3) -> Index:
        return self.kind(self.device, seed=seed, width=width)


def choose(device: str | torch.device = "auto") -> Kernels:
    """The best kernels for `auto`, `cpu`, `cuda` or `cuda:N`."""
    name = str(device)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return Kernels(CpuIndex, torch.device("cpu"), CpuIndex.name)
    if not torch.cuda.is_available():
        raise InvalidInput(f"device is {name!r}, but torch finds no usable GPU; use cpu or auto")
    return Kernels(PlainIndex, torch.device(name), PlainIndex.name)
