"""The policies of a partition's tables, as tensors indexed by table number."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lastseen_core.index.base import counts_of
from lastseen_core.layout import ADMITTED, META, TABLE_MASK
from lastseen_core.policy.learned import Learned
from lastseen_core.settings import Order, Policy
from lastseen_core.units import INT64_MAX


class Policies:
    """Each table's policy, with what has been learnt so far. Make it anew when either changes."""

    def __init__(self, policies: Sequence[Policy], learned: Learned, device: torch.device) -> None:
        def column(values: Iterable[float | None], absent: float, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.tensor([absent if value is None else value for value in values], dtype=dtype, device=device)

        def flags(values: Iterable[bool]) -> Tensor:
            return column(values, False, torch.bool)

        self.each, self.learned = list(policies), learned
        self.capacity = column((p.capacity for p in policies), INT64_MAX, torch.int64)
        self.min_keep = column((p.min_keep for p in policies), 0, torch.int64)
        self.evict_share = column((p.evict_share for p in policies), 0)
        self.min_score = column((p.min_score for p in policies), 0)
        self.show_weight = column((p.show_weight for p in policies), 0)
        self.click_weight = column((p.click_weight for p in policies), 0)
        self.half_life = column((p.half_life for p in policies), math.inf)
        self.admit_score = column((p.admit_score for p in policies), math.inf)
        self.admit_after = column((p.admission_count for p in policies), 0, torch.int64)
        self.gated, self.any_gated = flags(p.gated for p in policies), any(p.gated for p in policies)
        self.sketches, self.any_sketches = flags(p.sketches for p in policies), any(p.sketches for p in policies)
        self.remembers = flags(p.learns for p in policies)
        """Whether the counts of a table's evicted ids go to the sketch."""

        self.ready: list[bool] = learned.ready.tolist()
        each = zip(policies, self.ready, strict=True)
        orders: list[Order] = ["lru" if p.order == "auto" and not ready else p.order for p, ready in each]
        self.users = Counter(orders)
        self.orders = {order: flags(own == order for own in orders) for order in self.users if order != "lru"}
        """The tables of each order that has priorities."""
        self.by_age = flags(order == "lru" for order in orders)

    def admitted(self, records: Tensor) -> Tensor:
        """Whether each record's id is admitted, by its flag or by its count."""
        meta = records[:, META].contiguous()
        tables, counts = meta & TABLE_MASK, counts_of(meta)
        if self.any_sketches:
            counts = self.learned.totals(records).where(self.sketches[tables], counts)
        return (meta & ADMITTED != 0) | (counts >= self.admit_after.index_select(0, tables))
