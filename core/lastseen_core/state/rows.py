"""Reading how full the tables are, and what `order="auto"` has learnt."""

import numpy as np
import torch

from lastseen_core.columns import Array
from lastseen_core.layout import AGES, CLASSES, COUNTS, META, TABLE_MASK
from lastseen_core.policy.selection import scan
from lastseen_core.protocol.log import Handlers
from lastseen_core.protocol.statistics import BAND, CountRows, PartitionRows
from lastseen_core.state.model import Model

HANDLERS: Handlers = {}


@CountRows.handler(HANDLERS)
def count_rows(model: Model, _: CountRows) -> PartitionRows:
    tables, policies, learned = model.tables, model.tables.policies, model.tables.learned
    names, admitted = list(tables.numbers), tables.sizes()
    for index in tables.indexes:
        waiting = scan(index, policies.gated, lambda records: ~policies.admitted(records))
        for number, count in enumerate(torch.bincount(index.records[waiting, META] & TABLE_MASK).tolist()):
            admitted[names[number]] -= count
    exposures = learned.evidence[:, 1] * learned.ready[learned.tables][:, None, None]
    sums = np.stack([_banded(learned.rates * exposures), _banded(exposures)], 1)
    learners = [names[number] for number in learned.tables.tolist()]
    return {"admitted": admitted, "learners": learners, "sums": sums.reshape(len(sums), 2 * CLASSES // BAND**2)}


def _banded(values: Array) -> Array:
    return np.asarray(values.reshape(len(values), AGES // BAND, BAND, COUNTS // BAND, BAND).sum((2, 4)))
