"""Managed collision for TorchRec, driven by a tracker. Needs TorchRec."""

import bisect
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.mc_modules import ManagedCollisionCollection, ManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from lastseen._embeddings.id_map import IdMap
from lastseen._embeddings.mapped import MappedTable, checked_size, host_ids
from lastseen._embeddings.passes import check_untraced, is_repeated, refuse_tracing
from lastseen._embeddings.rows import FALLBACK
from lastseen._embeddings.saved_rows import SAVED_WIDTH, saved_ids
from lastseen._embeddings.transfers import upload
from lastseen_core.errors import InvalidInput

Features = dict[str, JaggedTensor]


class TrackedCollisionModule(ManagedCollisionModule):  # type: ignore[misc]
    """A TorchRec managed collision module whose ids are admitted and evicted by a tracker.

    It goes where `MCHManagedCollisionModule` goes; `tracker.attach(model)` then decides which ids keep a row.

    The first of the `zch_size` rows, or of each shard's, is shared by all ids that have none. Unless it is sharded,
    every rank of `process_group` must make each training call.
    """

    _id_map: Tensor
    _unbuffered: tuple[str, ...] = ()
    """The tensors of its state that are buffers only while it is saved or loaded."""

    def __init__(
        self,
        zch_size: int,
        device: torch.device | str = "cpu",
        *,
        process_group: Any = None,
        output_global_offset: int = 0,
        output_segments: list[int] | None = None,
    ) -> None:
        self._size = checked_size("zch_size", zch_size, 2)
        segments = output_segments or [output_global_offset, output_global_offset + self._size]
        super().__init__(torch.device(device), segments)
        id_map = IdMap([self._size - 1], replicated=output_segments is None, group=process_group)
        shard = segments.index(output_global_offset), len(segments) - 1
        self._mapped = MappedTable(id_map, first_row=output_global_offset, shard=shard)
        # TorchRec shards only buffers, and DDP broadcasts them before every forward, so only a shard has any.
        # The map's is written when the state is saved, and read when it is loaded.
        lines = self._size if output_segments else 0
        self.register_buffer("_id_map", torch.empty((lines, SAVED_WIDTH), dtype=torch.int64, device=device))
        if not output_segments:
            self._unbuffered = tuple(self._buffers)
            self.__dict__.update({name: self._buffers.pop(name) for name in self._unbuffered})

    @property
    def is_shard(self) -> bool:
        return not self._mapped.map._replicated

    @property
    def overflows(self) -> int:
        """How many training lookups on this rank found the table full."""
        return self._mapped.map.overflows[self._mapped.number]

    def ids(self) -> Tensor:
        """The ids that have a row on this rank, in the order of their rows."""
        return self._mapped.map.held(self._mapped.number)[0]

    def forward(self, features: Features, mutate_miss_lengths: bool = True) -> Features:
        return self.remap(features)

    def preprocess(self, features: Features) -> Features:
        return features

    def profile(self, features: Features) -> Features:
        return features

    def remap(self, features: Features, mutate_miss_lengths: bool = True, write_weights: Any = None) -> Features:
        """Replace each id with its row.

        In training this also gives rows to new ids, which saves `profile` a second search.
        """
        if isinstance(features, torch.fx.Proxy):
            refuse_tracing()
        return {
            name: JaggedTensor(
                values=self._rows(feature.values()),  # to export or compile this whole, use lastseen.freeze(model)
                lengths=feature.lengths_or_none(),
                offsets=feature.offsets_or_none(),
                weights=feature.weights_or_none(),
            )
            for name, feature in features.items()
        }

    def evict(self) -> Tensor | None:
        """The rows freed since the last call, unless the tracker was attached to their weights and reset them."""
        rows, self._mapped.unreset = self._mapped.unreset, None
        return None if rows is None else upload(rows, self._id_map.device)

    def output_size(self) -> int:
        return self._size

    def input_size(self) -> int:
        return 0  # no bound, so TorchRec deals ids to shards by their remainder

    def buckets(self) -> int:
        return self._mapped.shard[1]

    def open_slots(self) -> Tensor:
        return torch.tensor([self._mapped.map.free(self._mapped.number)])

    def validate_state(self) -> None:
        """Do nothing, since loading has checked the state."""

    def reset_inference_mode(self) -> None:
        """Forget the freed rows. TorchRec's quantisation makes this call."""
        self._mapped.unreset = None

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_tracing()

    def rebuild_with_output_id_range(
        self, output_id_range: tuple[int, int], output_segments: list[int], device: torch.device | None = None
    ) -> "TrackedCollisionModule":
        if len(self._mapped.ids()) or self._mapped.resets:
            raise InvalidInput("this module holds ids or is attached; shard the model first, then load and attach it")
        start, stop = output_id_range
        return type(self)(
            stop - start, device or self.device, output_global_offset=start, output_segments=output_segments
        )

    @_disable_dynamo
    def _rows(self, ids: Tensor) -> Tensor:
        rows = np.maximum(self._mapped.rows(ids, allocate=self.training), FALLBACK) + self._mapped.first_row
        return upload(torch.from_numpy(rows).to(ids.dtype), ids.device)

    def _save_to_state_dict(self, *args: Any) -> None:
        with self._buffered():
            self._id_map.copy_(self._mapped.map.save(self._mapped.number))
            super()._save_to_state_dict(*args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.__dict__.update({name: fn(vars(self)[name]) for name in self._unbuffered})
        return super()._apply(fn, recurse)

    @contextlib.contextmanager
    def _buffered(self) -> Iterator[None]:
        kept = {name: self.__dict__.pop(name) for name in self._unbuffered}
        if kept:
            self._buffers.update(kept, _id_map=kept["_id_map"].new_empty((self._size, SAVED_WIDTH)))
        try:
            yield
        finally:
            self.__dict__.update({name: self._buffers.pop(name) for name in kept})
            if kept:
                self._id_map = self._id_map.new_empty((0, SAVED_WIDTH))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = state_dict.get(prefix + "_id_map")
        if saved is not None and saved.shape == (self._size, SAVED_WIDTH):  # otherwise torch reports what is wrong
            if not self._mapped.owns(saved_ids(saved)).all():
                raise InvalidInput(
                    f"{prefix}_id_map was not saved from {self.buckets()} shards; "
                    "load it on as many as saved it, or unsharded"
                )
            self._mapped.map.load(self._mapped.number, saved)
        with self._buffered():
            super()._load_from_state_dict(state_dict, prefix, *args)


class TrackedCollisionCollection(ManagedCollisionCollection):  # type: ignore[misc]
    """A `ManagedCollisionCollection` with a `TrackedCollisionModule` for each table, which maps them all at once.

    Under DDP a batch costs one exchange, however many tables there are.
    """

    def __init__(
        self,
        embedding_configs: Sequence[BaseEmbeddingConfig],
        device: torch.device | str = "cpu",
        *,
        process_group: Any = None,
    ) -> None:
        if not embedding_configs:
            raise InvalidInput("embedding_configs is empty; give it at least one table")
        for config in embedding_configs:
            config.feature_names = config.feature_names or [config.name]  # as TorchRec's collections do
        modules = {config.name: TrackedCollisionModule(config.num_embeddings, device) for config in embedding_configs}
        super().__init__(modules, embedding_configs)
        self._map = IdMap([module.output_size() - 1 for module in modules.values()], group=process_group)
        self._map.names = list(modules)
        for number, module in enumerate(modules.values()):
            module._mapped = MappedTable(self._map, number)
        self._numbers = [number for number, config in enumerate(embedding_configs) for _ in config.feature_names]

    @property
    def _feature_ends(self) -> list[int]:
        """How many features there are up to the last of each table."""
        return [bisect.bisect_right(self._numbers, number) for number in range(len(self._map.tables))]

    def forward(self, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> KeyedJaggedTensor:
        return self._remap(features)  # to export or compile this whole, use lastseen.freeze(model)

    @_disable_dynamo
    def _remap(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        check_untraced(features.values())
        if (keys := features.keys()) != self._feature_names:
            if missing := set(self._feature_names) - set(keys):
                raise InvalidInput(f"the batch has no feature {min(missing)!r}")
            features = features.permute([keys.index(name) for name in self._feature_names])
        flat = host_ids("values", ids := features.values())
        if (offsets := features.offset_per_key())[-1] != len(ids):
            raise InvalidInput(f"lengths sum to {offsets[-1]}, but there are {len(ids)} values")
        if min(features.length_per_key()) < 0:
            raise InvalidInput("lengths holds a negative number")
        ends = [offsets[end] for end in self._feature_ends]
        spans, allocate = list(map(slice, [0, *ends], ends)), self.training and not is_repeated()
        for module, span in zip(self._managed_collision_modules.values(), spans if allocate else (), strict=False):
            module._mapped.watch(flat[span], ids[span])
        own = [flat[span] for span in spans]
        rows = np.concatenate(self._map.rows(range(len(own)), own, allocate=allocate, device=ids.device))
        variable = features.variable_stride_per_key()
        return KeyedJaggedTensor(
            keys=features.keys(),
            values=upload(torch.from_numpy(np.maximum(rows, FALLBACK, out=rows)).to(ids.dtype), ids.device),
            weights=features.weights_or_none(),
            lengths=features.lengths(),
            offsets=features.offsets_or_none(),
            stride=None if variable else features.stride(),
            stride_per_key_per_rank=features.stride_per_key_per_rank() if variable else None,
            length_per_key=features.length_per_key(),
            offset_per_key=offsets,
            inverse_indices=features.inverse_indices_or_none(),
        )
