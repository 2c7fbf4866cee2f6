"""Embedding modules with a fixed number of rows, for raw 64-bit ids."""

import copy
import logging
import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports no compiler
from torch.nn import functional

from lastseen._embeddings.id_map import IdMap
from lastseen._embeddings.mapped import PADDING, MappedTable, checked_ids, checked_size
from lastseen._embeddings.new_rows import Init
from lastseen._embeddings.passes import check_untraced, refuse_tracing, will_get_gradients
from lastseen._embeddings.rows import NO_ROW
from lastseen._embeddings.transfers import upload
from lastseen_core.errors import InvalidInput
from lastseen_core.units import INT64_MAX, INT64_MIN

logger = logging.getLogger("lastseen")
Round_co = TypeVar("Round_co", covariant=True)

_TORCH_OPTIONS = {"max_norm", "norm_type", "scale_grad_by_freq", "sparse", "mode", "include_last_offset"}
_SAMPLED_ROWS = 32


class Evictor(Protocol[Round_co]):
    """The part of a tracker that `evict_weak` needs."""

    def evict(self) -> Round_co: ...

    def _remove_unpinned(self, table: str, choose: Callable[[], Tensor]) -> None: ...


def _checked_padding(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not INT64_MIN <= int(value) <= INT64_MAX:
        raise InvalidInput(f"padding_idx is {value!r}; it must be an int64 id, or None")
    return operator.index(value)


class Dynamic(nn.Module):
    """The base of `DynamicEmbedding` and `DynamicEmbeddingBag`.

    They also derive from torch's own modules, by which DDP knows to expect sparse gradients.
    """

    weight: Tensor
    embedding_dim: int
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        table: str | None = None,
        default_value: float = 0.0,
        init_fn: Init | None = None,
        process_group: Any = None,
        padding_idx: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self.capacity = checked_size("capacity", capacity, 1)
        if unknown := options.keys() - _TORCH_OPTIONS:
            raise InvalidInput(f"{min(unknown)} is not an option of {type(self).__name__}")
        options |= {"device": device, "dtype": dtype}
        super().__init__(self.capacity + 1, checked_size("embedding_dim", embedding_dim, 1), **options)
        self.table, self.default_value, self.init_fn = table, default_value, init_fn
        self._mapped = MappedTable(IdMap([self.capacity], group=process_group))
        self._mapped.name = table or type(self).__name__
        self.padding_idx = padding_idx
        if init_fn is not None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, ids: Tensor, *, capacity: int | None = None, **options: Any) -> Self:
        """A module in which `ids[i]` has the vector `embeddings[i]`. Seed the tracker with the same ids."""
        ids = checked_ids("ids", ids)
        if embeddings.dim() != 2 or ids.shape != embeddings.shape[:1] or len(ids.unique()) < len(ids):
            raise InvalidInput(f"ids must hold one distinct id for each row of embeddings {list(embeddings.shape)}")
        capacity = checked_size("capacity", len(ids) if capacity is None else capacity, len(ids))
        options = {"device": embeddings.device, "dtype": embeddings.dtype, **options}
        module = cls(capacity, embeddings.shape[1], **options)
        module._mapped.apply(None, ids)
        rows = module.rows(ids)
        module.weight.data[rows[rows > NO_ROW]] = embeddings.detach().to(module.weight)[rows > NO_ROW]
        return module

    @property
    def padding_idx(self) -> int | None:
        return self._mapped.padding

    @padding_idx.setter
    def padding_idx(self, value: int | None) -> None:
        if "_mapped" in vars(self):  # torch's constructor sets it before there is a map
            self._mapped.padding = None if value is None else _checked_padding(value)

    @property
    def overflows(self) -> int:
        """How many training lookups on this rank found the table full, and shared the fallback row."""
        return self._mapped.map.overflows[0]

    @property
    def free_rows(self) -> int:
        return self._mapped.map.free(0)

    def ids(self) -> Tensor:
        """The ids that have a row, in the order of their rows, on the CPU."""
        return self._mapped.map.held(0)[0]

    def rows(self, ids: Tensor) -> Tensor:
        """Each id's row of `weight`: 0 if it waits for one, or -1. Allocates nothing."""
        check_untraced(ids)
        rows = torch.from_numpy(self._mapped.rows(checked_ids("ids", ids), allocate=False))
        return upload(rows.clamp_(min=NO_ROW), self.weight.device)

    def evict_weak(self, tracker: Evictor[Round_co], *, norm: float) -> Round_co:
        """Evict the ids whose weights have an L2 norm below `norm`, and return what `tracker.evict()` does.

        Every rank must make the call. It goes through the tracker, so pins hold and followers hear of it.
        """
        if not self._mapped.resets:
            raise InvalidInput("this module is attached to no tracker; call tracker.attach(model, optimizer) first")

        def weak() -> Tensor:
            ids, rows = self._mapped.map.held(0)
            return ids[torch.linalg.vector_norm(self.weight.detach(), dim=1).cpu()[rows] < norm]

        tracker._remove_unpinned(self._mapped.name, weak)
        return tracker.evict()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            (getattr(self, "init_fn", None) or nn.init.normal_)(self.weight)

    def extra_repr(self) -> str:
        options = {name: value for name in ("padding_idx", "max_norm") if (value := getattr(self, name)) is not None}
        shown = (f"{name}={value!r}" for name, value in {"table": self.table, **options}.items())
        return f"{self.capacity}, {self.embedding_dim}, {', '.join(shown)}"

    def get_extra_state(self) -> Tensor:
        """The id map, for the state dict. It is no buffer, which DDP would broadcast before every forward."""
        self._check_copy()
        return self._mapped.map.save(0)

    def set_extra_state(self, state: Tensor) -> None:
        self._mapped.map.load(0, state)
        self._mapped.origin = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = state_dict.get(key := prefix + "weight")
        fits = isinstance(saved, Tensor) and saved.shape[1:] == self.weight.shape[1:]
        if saved is not None and fits and len(saved) < len(self.weight) and prefix + "_extra_state" in state_dict:
            rest = self.weight.detach()[len(saved) :]
            if rest.is_meta:  # as with `assign=True`, where the checkpoint gives the device and the dtype
                (self.init_fn or nn.init.normal_)(rest := saved.new_empty(rest.shape))
            state_dict[key] = torch.cat([saved.to(rest), rest])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = type(self).__new__(type(self))
        nn.Module.__setstate__(twin, copy.deepcopy(nn.Module.__getstate__(self), memo))
        if type(self.weight) is nn.Parameter and not self.weight.is_meta:
            twin._mapped.origin = weakref.ref(self._mapped), self._sample()
        return twin

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_tracing()

    def _sample(self) -> Tensor:
        """Some weights of the first rows, which ids take first, and of rows throughout."""
        weight = self.weight.detach()[:, :4]
        return torch.cat([weight[:_SAMPLED_ROWS], weight[:: len(weight) // _SAMPLED_ROWS + 1]])

    def _check_copy(self, ids: Tensor | None = None) -> None:
        """Warn if this is an average that somebody keeps by hand, and it lacks any of these ids, or of the model's."""
        mapped = self._mapped
        if not (mapped.origin and (original := mapped.origin[0]())):
            return
        if torch.equal(sample := self._sample(), mapped.origin[1].to(sample)):
            return
        ids = original.ids() if ids is None else ids
        if ((mapped.rows(ids, allocate=False) == NO_ROW) & (original.rows(ids, allocate=False) > NO_ROW)).any():
            mapped.origin = None
            logger.warning(
                "this copy of table %r has had its weights changed but not its id map, so it gives default_value for "
                "ids that the original has learned since. To average weights, use torch.optim.swa_utils.AveragedModel",
                mapped.name,
            )

    @_disable_dynamo
    def _rows_for(self, ids: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, bool]:
        """The rows, and whether torch can take them as they are. If not, they are still on the host."""
        rows = self._mapped.rows(ids, allocate=self.training and will_get_gradients(), offsets=offsets)
        if not (complete := not rows.size or int(rows.min()) > NO_ROW):
            self._check_copy(ids)
        # A padded bag always takes one path, since torch's kernel for padding rounds differently.
        padded = self.padding_idx is not None and isinstance(self, nn.EmbeddingBag)
        if complete and (self.max_norm is None or self.training) and not padded:
            return upload(torch.from_numpy(rows), self.weight.device), True
        return torch.from_numpy(rows), False

    def _lookup(self, rows: Tensor, max_norm: float | None) -> Tensor:
        return functional.embedding(
            rows, self.weight, None, max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def _vectors(self, rows: Tensor) -> Tensor:
        """The vector of each row.

        Padding gets zeros, and ids with no row the default value. They touch no row: even a zero gradient would move it
        under Adam. In eval mode `max_norm` leaves the weights alone, since scaling twice changes the last digit.
        """
        known, found, padding = self._split(rows)
        vectors = self.weight.new_full((rows.numel(), self.embedding_dim), self.default_value)
        if padding is not None:
            vectors.index_fill_(0, padding, 0)
        found = self._lookup(found, self.max_norm if self.training else None)
        vectors.index_copy_(0, known, found if self.training else self._renormed(found))
        return vectors.view(*rows.shape, self.embedding_dim)

    @_disable_dynamo
    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The places that have a row, their rows, and the places of padding. On a GPU, a mask would wait."""
        flat, device = rows.view(-1), self.weight.device
        known, padding = (flat > NO_ROW).nonzero().view(-1), None
        if self.padding_idx is not None and self.default_value:
            padding = upload((flat == PADDING).nonzero().view(-1), device)
        return upload(known, device), upload(flat[known], device), padding

    def _renormed(self, vectors: Tensor) -> Tensor:
        """These vectors, scaled down in place to `max_norm`. As in torch, the gradient does not see it."""
        if self.max_norm is not None:
            lines = torch.arange(len(vectors), device=vectors.device)
            torch.embedding_renorm_(vectors.detach(), lines, self.max_norm, self.norm_type)
        return vectors


class DynamicEmbedding(Dynamic, nn.Embedding):  # type: ignore[misc]
    """`nn.Embedding` for any int64 ids, of which `capacity` have a row at one time.

    An id gets a row when training first sees it or, under an admission rule, from the round that admits it; without
    one it gives `default_value`. When no row is free, new ids share row 0. In eval mode or under `no_grad` nothing is
    allocated. Under `torch.distributed`, every rank of `process_group` must make each training call.

    `table` defaults to the module's attribute name. `init_fn` fills the weights, and each row that is freed.
    `padding_idx` is a raw id, which gives zeros, gets no row and is never observed. `max_norm`, `norm_type`,
    `scale_grad_by_freq`, `sparse`, `device` and `dtype` are as in torch.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows, complete = self._rows_for(input)  # to export or compile this whole, use lastseen.freeze(model)
        return self._lookup(rows, self.max_norm) if complete else self._vectors(rows)


class DynamicEmbeddingBag(Dynamic, nn.EmbeddingBag):  # type: ignore[misc]
    """`nn.EmbeddingBag` for any int64 ids: as `DynamicEmbedding`, with `mode` and `include_last_offset`.

    Padding is left out of its bag.
    """

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        rows, complete = self._rows_for(input, offsets)  # to export or compile this whole, use lastseen.freeze(model)
        weight, padding = self.weight, None if self.padding_idx is None else rows.numel()
        if not complete:
            weight = self._vectors(functional.pad(rows.view(-1), (0, int(padding is not None)), value=PADDING))
            rows = self._lines(rows)
        return functional.embedding_bag(
            rows,
            weight,
            None if offsets is None else upload(offsets.long(), weight.device),
            self.max_norm if complete else None,
            self.norm_type,
            self.scale_grad_by_freq and complete,
            self.mode,
            self.sparse and complete,
            per_sample_weights,
            self.include_last_offset,
            padding,
        )

    @_disable_dynamo
    def _lines(self, rows: Tensor) -> Tensor:
        """The line of each row's vector. All padding has the one after the last."""
        lines = torch.arange(rows.numel(), device=rows.device).view(rows.shape)
        return upload(lines.masked_fill_(rows == PADDING, rows.numel()), self.weight.device)
