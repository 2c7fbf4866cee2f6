"""The training loop of a replay: a `DynamicEmbedding` under `lastseen.manage`, with one weight in each row."""

import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lastseen import DynamicEmbedding, Tracker, manage
from lastseen_service.datasets.columns import Ints


def misses(name: str, ids: Ints, ends: Ints, times: Ints, rows: int, settings: dict[str, Any]) -> NDArray[np.bool_]:
    """Whether each id had no row when its batch began. Each batch has an end and a time; `settings` are a tracker's."""
    logging.getLogger("lastseen").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    table, missed = DynamicEmbedding(rows, 1, table=name, sparse=True), []
    optimizer = torch.optim.SGD(table.parameters())
    with manage(table, optimizer, Tracker("advise", "memory://", **settings)) as tracker:
        for batch, time in zip(map(torch.from_numpy, np.split(ids, ends[:-1])), times, strict=True):
            if settings["unit"] != "step":
                tracker.set_time(time)
            missed.append(table.rows(batch).numpy() <= 0)  # row 0 is shared by the admitted ids that wait for one
            table(batch)
            optimizer.step()
    return np.concatenate(missed)
