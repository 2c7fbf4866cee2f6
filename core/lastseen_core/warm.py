"""Compile and load every kernel ahead of the first request."""

import numpy as np
import torch

from lastseen_core.batch import EMPTY
from lastseen_core.index import Kernels
from lastseen_core.index.base import Keys
from lastseen_core.returns import Returns


def warm_up(kernels: Kernels) -> None:
    index, ids = kernels.index(seed=0), torch.arange(2, device=kernels.device)
    index.merge(Keys.of(0, ids), ids, 1)
    index.find(Keys.of(0, ids))
    index.histogram(ids, 1)
    index.remove(index.older(ids + 1))
    returns, none = Returns([1], 0), np.empty(0, np.int64)
    returns.observe(none, EMPTY, True)
    returns.evicted(none, {"offsets": EMPTY.offsets, "ids": none}, [])
