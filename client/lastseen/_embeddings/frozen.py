"""`freeze`: a copy of a model for serving, whose embeddings are read-only and made of plain torch operations."""

import copy
import itertools
import sys
from typing import Any, Optional

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from lastseen._embeddings.dynamic import Dynamic, DynamicEmbedding, DynamicEmbeddingBag
from lastseen._embeddings.hooks import Hook
from lastseen._embeddings.perfect_hash import PerfectHash
from lastseen._embeddings.rows import NO_ROW
from lastseen_core.errors import InvalidInput

_Maybe = Optional[Tensor]  # noqa: UP045, as fx in torch 2.7 cannot write `Tensor | None`
_PADDING_ROW = 1
_TRACKING = "lastseen._tracking."  # a tracker that the model keeps as an attribute is None in the copy
_KEPT = "embedding_dim", "padding_idx", "default_value", "table", "mode", "include_last_offset"
_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def freeze(module: nn.Module) -> nn.Module:
    """A copy for serving, in which every lastseen module is replaced by a read-only one of plain torch operations.

    It gives what `module` gives in eval mode, keeps only the rows in use, and can be scripted, traced, exported and
    compiled whole. `module` is left as it is. DDP and `torch.compile` wrappers are left out of the copy.
    """
    if not isinstance(module, nn.Module):
        raise InvalidInput(f"module is a {type(module).__name__}; it must be a torch module")
    copies: dict[int, Any] = {}  # `deepcopy` takes these in place of the modules that they stand for
    parts = list(module.modules())
    with torch.no_grad():
        for part in parts:
            if isinstance(part, Dynamic):
                copies[id(part)] = _frozen(part)
            copies |= {id(each): None for each in vars(part).values() if type(each).__module__.startswith(_TRACKING)}
        if "torchrec" in sys.modules:
            from lastseen._embeddings import frozen_collision

            frozen_collision.freeze_tracked(parts, copies)
    for part in parts:
        if id(part) in copies:  # the user's hooks may change what it gives
            vars(copies[id(part)]).update({name: copy.copy(vars(part)[name]) for name in _HOOKS})
    for part in reversed(parts):
        if (inner := _wrapped(part)) is not None:
            copies[id(part)] = copy.deepcopy(inner, copies)
    served = copy.deepcopy(module, copies)
    for part in served.modules():
        ours = [key for key, hook in (part._forward_pre_hooks | part._forward_hooks).items() if isinstance(hook, Hook)]
        for name, key in itertools.product(_HOOKS, ours):
            vars(part)[name].pop(key, None)
    if "torchrec" in sys.modules:
        frozen_collision.let_script(served)
    return served.eval().requires_grad_(False)


def _wrapped(module: nn.Module) -> nn.Module | None:
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return module._modules.get("module" if is_parallel else "_orig_mod")


def _frozen(module: Dynamic) -> nn.Module:
    """A graph module, which names no class of ours, so that even its pickle loads without lastseen."""
    if "forward" in vars(module) or type(module).forward not in (DynamicEmbedding.forward, DynamicEmbeddingBag.forward):
        raise InvalidInput(
            f"{type(module).__name__} has a forward of its own, which freeze would lose; "
            "make the embedding an attribute of that module, in place of its base class"
        )
    if module.weight.is_meta:
        raise InvalidInput("the weights are on the meta device; load a checkpoint first, then freeze")
    if "weight" in vars(module):
        raise InvalidInput("a hook computes this weight, as in pruning; remove the hook to make it final, then freeze")
    module._check_copy()
    template = (FrozenEmbeddingBag if isinstance(module, DynamicEmbeddingBag) else FrozenEmbedding)(module)
    frozen = fx.symbolic_trace(template).to(module.weight.device)
    kept = {name: getattr(module, name) for name in _KEPT if hasattr(module, name)}
    vars(frozen).update(kept)
    frozen.meta[fx.graph_module._USER_PRESERVED_ATTRIBUTES_KEY] = kept
    return frozen


class _Frozen(PerfectHash):
    """The rows in use, after one for unknown ids and any for padding.

    They are not called `weight`, so that code which reads that by row number fails rather than reads other rows.
    """

    def __init__(self, module: Dynamic) -> None:
        super().__init__()
        with module._mapped.map._lock:  # a follower may apply a round meanwhile
            rows = module.rows(ids := module._mapped.ids()).cpu()
            ids, rows = ids[rows > NO_ROW], rows[rows > NO_ROW]
            used, rows = rows.unique_consecutive(return_inverse=True)  # those that wait come last, and share a row
            first = 1 + (module.padding_idx is not None)
            vectors = module.weight.new_zeros((first + len(used), module.embedding_dim))
            torch.index_select(module.weight, 0, used.to(vectors.device), out=vectors[first:])
        module._renormed(vectors)
        vectors[0] = module.default_value
        rows += first
        if module.padding_idx is not None:
            ids = torch.cat([ids, ids.new_tensor([module.padding_idx])])
            rows = functional.pad(rows, (0, 1), value=_PADDING_ROW)
        self.vectors = nn.Parameter(vectors, requires_grad=False)
        self.hold(ids, rows)


class FrozenEmbedding(_Frozen):
    """The read-only form of a `DynamicEmbedding`."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.embedding(self.vectors, self.find(input.flatten()).view_as(input))


class FrozenEmbeddingBag(_Frozen):
    """The read-only form of a `DynamicEmbeddingBag`."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.mode, self.include_last_offset = module.mode, module.include_last_offset
        self.padding_row = None if module.padding_idx is None else _PADDING_ROW

    def forward(self, input: Tensor, offsets: _Maybe = None, per_sample_weights: _Maybe = None) -> Tensor:
        return functional.embedding_bag(
            self.find(input.flatten()).view_as(input).long(),
            self.vectors,
            offsets,
            norm_type=2.0,  # fx writes the default out, as an int that TorchScript refuses
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_row,
        )
