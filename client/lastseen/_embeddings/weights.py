"""One embedding table's weights on this rank, and how its rows start afresh."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lastseen._embeddings.transfers import upload
from lastseen_core.columns import Array
from lastseen_core.errors import InvalidInput

Init = Callable[[Tensor], object]
"""Fills a tensor of new rows in place, as the functions of `torch.nn.init` do."""

_SAMPLED_WEIGHTS, _DRAWN = 512, 1 << 18
_MEDIAN_OF_NORMAL = 0.6745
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
        weight = self.weight
        return any(weight is parameter for group in optimizer.param_groups for parameter in group["params"])

    def shards(self) -> Iterator[Shard]:
        yield Shard(self.module.weight, range(self.size))

    def reset(self, rows: Tensor, optimizers: Iterable[Any], init: Init | None = None) -> None:
        """Give these distinct rows new weights, and no gradient or optimizer state."""
        if (padding := getattr(self.module, "padding_idx", None)) is not None and not hasattr(self.module, "_mapped"):
            rows = rows[rows != padding]
        for shard in self.shards():
            weight, here, lines = shard.weight, rows, rows
            if len(shard.rows) < self.size or shard.at:
                here = rows[(rows >= shard.rows.start) & (rows < shard.rows.stop)]
                lines = here - shard.rows.start + shard.at
            if not here.numel():
                continue
            fill, data = init or getattr(self.module, "init_fn", None) or self.init, weight.data
            # Through `data`, or autograd would take this for a change under the other lookups of the step.
            fresh, lines = self._initial_weights(here, shard.column, data, fill), upload(lines, data.device)
            data.index_copy_(0, lines, fresh.to(data.dtype))
            for state in shard.fused_state:
                _fill_rows(state, lines, 0)
            for state, value in _per_row_state(weight, optimizers):
                _fill_rows(state, lines, value)

    def _initial_weights(self, rows: Tensor, column: int, weight: Tensor, fill: Init | None) -> Tensor:
        """New weights for these rows.

        They are the same on every replica and device, whatever their seeds, and drawn from nobody's random stream.
        """
        shape = rows.numel(), weight.shape[1]
        place = xxhash.xxh64_intdigest(ascii((self.name, column)).encode())
        seed = xxhash.xxh64_intdigest(rows.numpy().tobytes(), place)
        if fill is None:
            return upload(torch.from_numpy(_normal(shape, seed)), weight.device) * _spread(weight)
        fresh = torch.empty(shape, device="cpu")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            fill(fresh)
        return upload(fresh, weight.device)


def optimizers_of(optimizer: Any) -> list[Any]:
    """One optimizer, several or none, as a list."""
    given = [] if optimizer is None else list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for each in given:
        if not hasattr(each, "param_groups"):
            raise InvalidInput(f"optimizer is a {type(each).__name__}; it must be an optimizer, or a list of them")
    return given


def _normal(shape: tuple[int, int], seed: int) -> Array:
    """Standard normal values. A few are a stretch of those drawn once, since drawing costs more than the lookup."""
    if (size := shape[0] * shape[1]) > _DRAWN // 2:
        return np.random.default_rng(seed).standard_normal(shape, np.float32)
    start = seed % (_DRAWN - size)
    return _drawn()[start : start + size].reshape(shape)


@functools.cache
def _drawn() -> Array:
    return np.random.default_rng(0).standard_normal(_DRAWN, np.float32)


def _spread(weight: Tensor) -> Tensor:
    """The standard deviation of a table's typical weights. Nothing records how it was initialised.

    It stays on the device, since reading it would wait.
    """
    step = max(min(weight.numel() // _SAMPLED_WEIGHTS, weight.shape[0] // 16), 1)
    return weight[::step].float().abs().nan_to_num_(0, 0).median() / _MEDIAN_OF_NORMAL


def _per_row_state(weight: Tensor, optimizers: Iterable[Any]) -> Iterator[tuple[Tensor, float]]:
    """Each tensor that has a line for every row of `weight`, with the value that a line starts from."""
    if isinstance(weight, nn.Parameter) and weight.grad is not None:
        yield weight.grad, 0
    for given in dict.fromkeys([*optimizers, *getattr(weight, "_in_backward_optimizers", ()), *(_STEPPED or ())]):
        optimizer = getattr(given, "optim", given)  # ZeroRedundancyOptimizer keeps its state one level down
        if not optimizer.state:
            continue
        for group in optimizer.param_groups:
            if any(weight is parameter for parameter in group["params"]):
                for key, state in optimizer.state.get(weight, {}).items():
                    if isinstance(state, Tensor) and state.shape[:1] == weight.shape[:1]:
                        yield state, float(group.get(_FIRST_VALUES.get(key), 0))


def _fill_rows(tensor: Tensor, lines: Tensor, value: float) -> None:
    if tensor.is_sparse:  # not coalesced first, since that would round the other rows differently
        ordered, listed = lines.sort().values, tensor._indices()[0]  # on a GPU, `isin` waits
        reset = ordered[torch.searchsorted(ordered, listed).clamp_(max=len(ordered) - 1)] == listed
        (values := tensor.detach()._values()).masked_fill_(reset.view(-1, *[1] * (values.dim() - 1)), value)
    else:
        tensor.detach().index_fill_(0, upload(lines, tensor.device), value)
