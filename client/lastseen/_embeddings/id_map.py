"""The map from raw ids to embedding rows, for several tables, kept equal on every replica.

It lives on the host whatever device the weights are on: a step's ids must come there anyway, to be tracked.
"""

import copy
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lastseen._embeddings import saved_rows
from lastseen._embeddings.rows import FALLBACK, NO_IDS, Reset, RowTable
from lastseen._embeddings.transfers import host
from lastseen_core.columns import Array, distinct
from lastseen_core.errors import Conflict, TooLarge
from lastseen_core.layout import ID, LAST_SEEN, META, TABLE_MASK
from lastseen_core.limits import MAX_TABLES

logger = logging.getLogger("lastseen")
F = TypeVar("F", bound=Callable[..., Any])
Watcher = Callable[[Array, Tensor, Tensor | None, Array | None], None]
"""Is shown a training lookup: its ids on the host, the tensor that they came in, any offsets of its bags, and, if
padding was left out of the ids, a mask of the tensor's other elements."""

_CPU = torch.device("cpu")


def _synchronized(method: F) -> F:
    """Run a method under the map's lock, since a serving replica may apply rounds beside its lookups."""

    @functools.wraps(method)
    def locked(self: "IdMap", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(F, locked)


class IdMap:
    """`capacities[t]` ids of table number `t` can have a row."""

    def __init__(self, capacities: Sequence[int], *, replicated: bool = True, group: Any = None) -> None:
        if len(capacities) > MAX_TABLES:
            raise TooLarge(f"there are {len(capacities):,} tables; the limit is {MAX_TABLES:,}")
        self.capacities = list(capacities)
        self.names = [""] * len(capacities)
        self.overflows = [0] * len(capacities)
        """How many training lookups on this rank found each table full."""
        self._replicated, self._group = replicated, group
        self._configured: dict[int, bool] = {}
        self._gate_lost: set[int] = set()
        self._start()

    def _start(self) -> None:
        self.tables = [RowTable(capacity) for capacity in self.capacities]
        self.resets: list[Reset] = [len] * len(self.tables)
        self.watchers: list[Watcher | None] = [None] * len(self.tables)
        self.discarded = [0] * len(self.tables)
        """On this rank, the gradients of the lookups up to this number were thrown away, as in a skipped step."""
        self._lock = threading.RLock()

    @property
    def speaks_for_replicas(self) -> bool:
        """Whether this is the first of the ranks that hold this very map."""
        return not self._has_replicas() or dist.get_rank(self._group) == 0

    @_synchronized
    def rows(
        self, numbers: Sequence[int], ids: Sequence[Array], *, allocate: bool, device: torch.device = _CPU
    ) -> list[Array]:
        """The rows of each table's ids, with FALLBACK or NO_ROW for those that have none.

        The tables are distinct. With `allocate`, every replica must make the call. They talk on the host if
        their backend can, and otherwise on `device`, which holds the ids.
        """
        tables = [self.tables[number] for number in numbers]
        if not allocate:
            return list(map(RowTable.read, tables, ids))
        theirs, discarded = [NO_IDS] * len(tables), [self.discarded[number] for number in numbers]
        if self._has_replicas():
            theirs, discarded = self._exchange(numbers, ids, discarded, device)
        return list(map(self._train, numbers, ids, theirs, discarded))

    def gate(self, table: int, gated: bool) -> None:
        """Say whether the ids of a table need an admission before they get a row."""
        self._configured[table] = gated
        self.tables[table].gated = gated and table not in self._gate_lost

    @_synchronized
    def admit(self, table: int, ids: Tensor) -> None:
        given, own = host(ids), self.tables[table]
        own.give(distinct(given[own.find(given)[1]]), self.resets[table], wait=True)

    @_synchronized
    def release(self, table: int, ids: Tensor) -> Tensor:
        """Forget these ids, and return the rows that this frees, ascending."""
        return torch.from_numpy(self.tables[table].release(host(ids), self.resets[table]))

    @_synchronized
    def held(self, table: int) -> tuple[Tensor, Tensor]:
        """The ids that have a row, and their rows, on the CPU."""
        ids, rows = self.tables[table].held()
        return torch.from_numpy(ids), torch.from_numpy(rows)

    def waiting(self, table: int) -> Tensor:
        """The admitted ids that have no row yet, ascending, on the CPU."""
        return torch.from_numpy(self.tables[table].waiting.copy())

    def free(self, table: int) -> int:
        return self.tables[table].free

    @_synchronized
    def save(self, table: int) -> Tensor:
        return saved_rows.save(self.tables[table], self.names[table], gate_lost=table in self._gate_lost)

    @_synchronized
    def load(self, table: int, state: Tensor) -> None:
        """Replace a table with what `save` gave, which may come from a smaller one."""
        gated, lost = saved_rows.load(self.tables[table], state)
        self._gate_lost, self.discarded[table] = self._gate_lost - {table} | ({table} if lost else set()), 0
        self.tables[table].gated = self._configured.get(table, gated) and not lost

    @_synchronized
    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to nothing."""
        kept = "capacities", "names", "overflows", "_replicated", "_group", "_configured", "_gate_lost"
        return {key: vars(self)[key] for key in kept} | {
            "saved": [self.save(n).numpy() for n in range(len(self.tables))]
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> "IdMap":
        """A process group cannot be copied, so the copy shares it."""
        memo[id(self)] = twin = IdMap.__new__(IdMap)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), {id(self._group): self._group}))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: value for key, value in state.items() if key not in _OF_0_1_0 and key != "saved"})
        self._start()
        for number, saved in enumerate(state.get("saved", ())):
            self.load(number, torch.from_numpy(saved))
        for number, table in enumerate(self.tables if "_index" in state else ()):
            records = state["_index"].numpy()
            ids, rows = records[records[:, META] & TABLE_MASK == number][:, [ID, LAST_SEEN]].T
            table.restore(ids[rows > FALLBACK], rows[rows > FALLBACK], rows[rows > FALLBACK] * 0)
            table.waiting, table.gated = np.sort(ids[rows == FALLBACK]), bool(state["_gated"][number])

    def _has_replicas(self) -> bool:
        return self._replicated and dist.is_initialized() and dist.get_world_size(self._group) > 1

    def _train(self, number: int, ids: Array, theirs: Array, discarded: int) -> Array:
        table, size = self.tables[number], len(ids)
        table.lookups, table.settled = table.lookups + table.late, max(table.settled, discarded)
        ids = np.concatenate([ids, theirs]) if len(theirs) else ids
        rows, missed = table.find(ids, table.lookups * table.late)
        if len(missed) and len(missed := missed[table.due(ids[missed])] if table.gated else missed):
            table.give(distinct(wanted := ids[missed]), self.resets[number])
            rows[missed], left = table.find(wanted)
            if len(left):
                rows[missed[left]] = FALLBACK
                self._count_overflows(number, int((missed[left] < size).sum()))
        return rows[:size]

    def _exchange(
        self, numbers: Sequence[int], ids: Sequence[Array], discarded: list[int], device: torch.device
    ) -> tuple[list[Array], list[int]]:
        """The other replicas' new ids. A table that reclaims late needs all their ids, to know the rows in use."""
        if "cpu" in dist.get_backend_config(self._group):
            device = _CPU
        elif device == _CPU:
            device = torch.accelerator.current_accelerator() or _CPU

        def gathered(array: Array) -> Array:
            mine = torch.from_numpy(array).to(device)
            parts = mine.new_empty((dist.get_world_size(self._group), *mine.shape))
            dist.all_gather(list(parts), mine, self._group)
            return parts.numpy(force=True)

        tables, sent = [self.tables[number] for number in numbers], []
        for table, own in zip(tables, ids, strict=True):
            missing = own if table.late else own[table.find(own)[1]]
            sent.append(distinct(missing if table.late else missing[table.due(missing)]))
        held = [table.capacity - table.free + len(table.waiting) for table in tables]
        counts, sizes, dropped = gathered(np.array([list(map(len, sent)), held, discarded])).transpose(1, 0, 2)
        if (sizes != sizes[0]).any():
            raise Conflict(
                f"the ranks' maps of {', '.join(map(repr, self.names)):.200} differ, holding "
                f"{sizes.sum(1).tolist()} ids; every rank must load the same checkpoint, "
                "and call the same embeddings in the same order"
            )
        if not counts.any():
            return sent, dropped.min(0).tolist()
        flat = np.concatenate(sent)
        parts = gathered(np.pad(flat, (0, counts.sum(1).max() - len(flat))))
        by_rank = [np.split(part, own.cumsum())[:-1] for part, own in zip(parts, counts, strict=True)]
        return [np.concatenate(pieces) for pieces in zip(*by_rank, strict=True)], dropped.min(0).tolist()

    def _count_overflows(self, table: int, count: int) -> None:
        before = self.overflows[table]
        self.overflows[table] += count
        if count and (not before or len(str(before + count)) > len(str(before))):
            logger.warning(
                "table %r is full at %d ids, and %d lookups so far have shared its fallback row; "
                "use lastseen.manage, give it more rows, or evict sooner",
                self.names[table],
                self.capacities[table],
                before + count,
            )


_OF_0_1_0 = {"_index", "_device", "_gated", "_left", "_ends", "_starts", "_used", "_owners", "_free", "_unlisted"}
