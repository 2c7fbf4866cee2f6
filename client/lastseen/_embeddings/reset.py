"""Applying evictions by hand, where an id is its own row."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lastseen._embeddings.discovery import search, select
from lastseen._embeddings.mapped import checked_ids
from lastseen._embeddings.new_rows import Init
from lastseen._embeddings.weights import optimizers_of
from lastseen_core.errors import InvalidInput


def reset_rows(
    module: nn.Module, ids: Tensor | Mapping[str, Tensor], optimizer: Any = None, *, init_fn: Init | None = None
) -> None:
    """Give rows new weights, and clear their gradient and optimizer state. Every other row stays bit-identical.

    `ids` is a tensor for a module with one table, or a mapping by table name, such as `tracker.evict()` returns.
    `optimizer` is one or several; fused and in-backward ones are found without it. Nothing is communicated: give every
    rank the same ids, and replicas get the same weights while shards reset their own part.
    """
    found, optimizers = search(module), optimizers_of(optimizer)
    if isinstance(ids, Mapping):
        chosen = [(table, rows) for name, rows in ids.items() for table in select(found, name)]
    elif len(found) == 1:
        chosen = [(found[0], ids)]
    else:
        raise InvalidInput(f"the module has {len(found)} embedding tables; give ids as a mapping of table name to ids")
    work = []
    for table, given in chosen:
        if table.managed or table.weights is None:
            raise InvalidInput(f"{table.name!r} maps ids to rows, so its ids are not rows; use tracker.attach")
        table.weights.check()
        rows, size = checked_ids("ids", given).cpu().unique(), table.weights.size
        if len(outside := rows[(rows < 0) | (rows >= size)]):
            raise InvalidInput(
                f"ids holds {int(outside[0])}, but {table.name or 'the table'} has rows 0 to {size - 1}; "
                "for raw ids use DynamicEmbedding"
            )
        work.append((table.weights, rows))
    for weights, rows in work:
        weights.reset(rows, optimizers, init_fn)
