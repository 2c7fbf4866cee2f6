"""One embedding table's weights on this rank, and how its rows start afresh."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lastseen._embeddings.new_rows import Init, write_new_rows
from lastseen._embeddings.transfers import upload
from lastseen_core.errors import InvalidInput

_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"}  # Adagrad and Rprop do not start from zero


_STEPPED: "weakref.WeakSet[Any]" = weakref.WeakSet()


@functools.cache
def watch_optimizers() -> None:
    """From now on, note every optimizer that takes a step, so that a reset finds those that nobody named."""
    register_optimizer_step_pre_hook(_disable_dynamo(lambda optimizer, *_: _STEPPED.add(optimizer)))


class Shard(NamedTuple):
    """The part of a table that one tensor holds.

    Rows `rows` of the table, from column `column` on, lie in `weight` from line `at` on.
    """

    weight: Tensor
    rows: range
    column: int = 0
    at: int = 0
    fused_state: Sequence[Tensor] = ()


class Weights:
    """The weights of an `nn.Embedding` or `nn.EmbeddingBag`. Subclasses know other layouts."""

    def __init__(self, name: str, module: Any, init: Init | None = None) -> None:
        self.name, self.module, self.init = name, module, init

    @property
    def size(self) -> int:
        return int(self.module.num_embeddings)

    @property
    def weight(self) -> Tensor | None:
        """The whole weight, if the module holds it as one tensor."""
        return getattr(self.module, "weight", None)

    def check(self) -> None:
        """Raise if rows cannot be reset here."""
        weight = self.module.weight
        if not isinstance(weight, nn.Parameter) or type(weight.data) is not Tensor or weight.shape[:-1] != (self.size,):
            raise InvalidInput(
                f"the weight of {self.name!r} is not a whole, plain parameter, so its rows cannot be reset; "
                "leave it out of FSDP and parametrizations, or shard it with TorchRec"
            )

    def is_trained_by(self, optimizer: Any) -> bool:
        return self.weight is not None and bool(_group_of(self.weight, optimizer))

    def shards(self) -> Iterator[Shard]:
        yield Shard(self.module.weight, range(self.size))

    def reset(self, rows: Tensor, optimizers: Iterable[Any], init: Init | None = None) -> None:
        """Give these distinct rows new weights, and no gradient or optimizer state."""
        module, size = self.module, self.size
        if "_mapped" not in vars(module) and (padding := getattr(module, "padding_idx", None)) is not None:
            rows = rows[rows != padding]
        for shard in self.shards():
            weight, here, lines = shard.weight, rows, rows
            if len(shard.rows) < size or shard.at:
                here = rows[(rows >= shard.rows.start) & (rows < shard.rows.stop)]
                lines = here - shard.rows.start + shard.at
            if not here.numel():
                continue
            seed = xxhash.xxh64_intdigest(here.numpy().tobytes(), _seed_of(self.name, shard.column))
            lines, fill = upload(lines, weight.device), init or getattr(module, "init_fn", None) or self.init
            # Through `data`, or autograd would take this for a change under the other lookups of the step.
            write_new_rows(weight.data, lines, seed, fill)
            for state in shard.fused_state:
                _fill_rows(state, lines, 0)
            for state, value in _per_row_state(weight, optimizers):
                _fill_rows(state, lines, value)


@functools.cache
def _seed_of(table: str, column: int) -> int:
    return xxhash.xxh64_intdigest(ascii((table, column)).encode())


def optimizers_of(optimizer: Any) -> list[Any]:
    """One optimizer, several or none, as a list."""
    given = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for each in given:
        if not hasattr(each, "param_groups"):
            raise InvalidInput(f"optimizer is a {type(each).__name__}; it must be an optimizer, or a list of them")
    return given


def _per_row_state(weight: Tensor, optimizers: Iterable[Any]) -> Iterator[tuple[Tensor, float]]:
    """Each tensor that has a line for every row of `weight`, with the value that a line starts from."""
    if weight.is_leaf and weight.grad is not None:
        yield weight.grad, 0
    for given in dict.fromkeys([*optimizers, *vars(weight).get("_in_backward_optimizers", ()), *(_STEPPED or ())]):
        optimizer = getattr(given, "optim", given)  # ZeroRedundancyOptimizer keeps its state one level down
        for key, state in optimizer.state.get(weight, {}).items():
            if isinstance(state, Tensor) and state.shape[:1] == weight.shape[:1]:
                group = _group_of(weight, optimizer) if key in _FIRST_VALUES else {}
                yield state, float(group.get(_FIRST_VALUES.get(key, ""), 0))


def _group_of(weight: Tensor, optimizer: Any) -> dict[str, Any]:
    return next((group for group in optimizer.param_groups if id(weight) in map(id, group["params"])), {})


def _fill_rows(tensor: Tensor, lines: Tensor, value: float) -> None:
    if tensor.is_sparse:  # not coalesced first, since that would round the other rows differently
        ordered, listed = lines.sort().values, tensor._indices()[0]  # on a GPU, `isin` waits
        reset = ordered[torch.searchsorted(ordered, listed).clamp_(max=len(ordered) - 1)] == listed
        (values := tensor.detach()._values()).masked_fill_(reset.view(-1, *[1] * (values.dim() - 1)), value)
    else:
        tensor.detach().index_fill_(0, upload(lines, tensor.device), value)
