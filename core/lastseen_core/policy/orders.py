"""The orders. Each gives every record a priority: the lowest goes first, and ties go by last seen and then by id.

To add one, name it in `settings.Order`. mypy then asks for its case here, and nothing else needs to know of it.
"""

from typing import assert_never

import torch
from torch import Tensor

from lastseen_core.index.base import counts_of
from lastseen_core.index.scores import scores_at
from lastseen_core.layout import META, SCORE, TABLE_MASK
from lastseen_core.policy.policies import Policies
from lastseen_core.settings import Order


def priorities(records: Tensor, times: Tensor, policies: Policies) -> Tensor:
    """The int64 priority of each record by its table's order. `times` has each table's own."""
    if len(policies.users) == 1:
        return _priorities(next(iter(policies.users)), records, times, policies)
    found, tables = records.new_zeros(len(records)), records[:, META] & TABLE_MASK
    for order, uses in policies.orders.items():
        found = _priorities(order, records, times, policies).where(uses.index_select(0, tables), found)
    return found


def _priorities(order: Order, records: Tensor, times: Tensor, policies: Policies) -> Tensor:
    """Floats that are not negative sort as their bits do."""
    match order:
        case "lru":
            return records.new_zeros(len(records))
        case "lfu":
            return counts_of(records[:, META])
        case "score":
            if records.shape[1] <= SCORE:  # its tables are in the other index
                return records.new_zeros(len(records))
            tables = records[:, META] & TABLE_MASK
            half_lives = policies.half_life.index_select(0, tables)
            return scores_at(records, times.index_select(0, tables), half_lives).view(torch.int64)
        case "auto":
            return policies.learned.rates_of(records, times, discounted=True).view(torch.int32).long()
        case _:
            assert_never(order)
