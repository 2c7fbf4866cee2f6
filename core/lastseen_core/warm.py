"""Compile and load every kernel ahead of the first request."""

import torch

from lastseen_core.index import Kernels
from lastseen_core.index.base import Keys


def warm_up(kernels: Kernels) -> None:
    index, ids = kernels.index(seed=0), torch.arange(2, device=kernels.device)
    index.merge(Keys.of(0, ids), ids, 1)
    index.find(Keys.of(0, ids))
    index.histogram(ids, 1)
    index.remove(index.older(ids + 1))
