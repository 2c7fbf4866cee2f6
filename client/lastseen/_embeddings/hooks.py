"""Hooks that show `manage` the lookups of plain embeddings, and gradients that are thrown away."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils.hooks import RemovableHandle, unserializable_hook

from lastseen._embeddings.id_map import Watcher
from lastseen._embeddings.passes import is_repeated, will_get_gradients
from lastseen._embeddings.table import EmbeddingTable
from lastseen._embeddings.transfers import begin_pass, end_pass, host


class Hook:
    """A module's hook that does nothing in a copy of the module, which no tracker manages."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    @_disable_dynamo
    def __call__(self, *arguments: Any) -> None:
        if self._function:
            self._function(*arguments)

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()


def watch_plain(table: EmbeddingTable, watcher: Watcher) -> RemovableHandle:
    """Show `watcher` the training lookups of a table in which an id is its row."""
    assert table.weights

    def see(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (module.training and will_get_gradients()) or is_repeated():
            return
        given, offsets, *_ = (*args, *kwargs.values(), None)
        if isinstance(given, Tensor):
            ids = kwargs.get("input", given)
            ids = ids.values() if ids.is_nested else ids
            flat, padding = host(ids), getattr(module, "padding_idx", None)
            real = None if padding is None else flat != padding
            offsets = offsets if len(args) > 1 else kwargs.get("offsets")
            return watcher(flat if real is None else flat[real], ids, offsets, real)
        for key in table.keys:  # a fused or sharded TorchRec collection
            watcher(host(ids := given[key].values()), ids, None, None)

    handle: RemovableHandle = table.weights.module.register_forward_pre_hook(Hook(see), with_kwargs=True)
    return handle


def watch_passes(module: nn.Module) -> list[RemovableHandle]:
    """Let the lookups in a forward pass of a module on a GPU share one wait for their ids."""
    if not any(tensor.is_cuda for tensor in (*module.parameters(), *module.buffers())):
        return []
    begin = functools.partial(begin_pass, set(module.modules()) - {module})
    return [
        module.register_forward_pre_hook(Hook(begin), with_kwargs=True),
        module.register_forward_hook(Hook(end_pass), always_call=True),
    ]


def watch_gradients(table: EmbeddingTable) -> list[RemovableHandle]:
    """Notice a gradient that was thrown away with no step, as under a `GradScaler`. Its rows may then be taken."""
    weight, mapped = table.weight, table.mapped
    if not (mapped and isinstance(weight, Tensor) and weight.requires_grad):
        return []
    accumulated = 0

    def before_accumulating(_: Tensor) -> None:
        if weight.grad is None:
            mapped.map.discarded[mapped.number] = min(accumulated, mapped.table.lookups - 1)

    def after_accumulating(_: Tensor) -> None:  # `autograd.grad` runs only the other hook
        nonlocal accumulated
        accumulated = mapped.table.lookups

    return [
        weight.register_hook(unserializable_hook(before_accumulating)),
        weight.register_post_accumulate_grad_hook(after_accumulating),
    ]
