"""`manage`: hooks on a model and its optimizers that call the tracker at the right moments."""

import dataclasses
import functools
import logging
import operator
import types
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from lastseen._embeddings.attach import MappedTarget, targets_of
from lastseen._embeddings.discovery import search
from lastseen._embeddings.hooks import Hook, watch_gradients, watch_passes, watch_plain
from lastseen._embeddings.table import EmbeddingTable
from lastseen._embeddings.weights import optimizers_of
from lastseen._sending.capture import CapturedLookups
from lastseen._sending.requests import Job
from lastseen._tracking.steps import MOST_STEPS, USUAL_STEPS, Steps
from lastseen._tracking.tracker import Tracker
from lastseen_core.columns import Array
from lastseen_core.errors import InvalidInput
from lastseen_core.limits import MAX_KEYS
from lastseen_core.settings import Settings

logger = logging.getLogger("lastseen")

STATE_KEY = "lastseen"
_LEAST_TURNOVER = 1 / 16
"""Of that of all tables. A round costs time in proportion to all rows, so a small table cannot call for one."""
_MANAGERS: "weakref.WeakKeyDictionary[Any, weakref.ref[Manager]]" = weakref.WeakKeyDictionary()


def manage(model: Any, optimizer: Any, tracker: Tracker | None = None) -> Tracker:
    """Keep a model's embedding tables full of the ids that are most worth a row, through any ordinary training loop.

    It observes every training lookup, runs rounds after optimizer steps, and puts the tracker's state in the
    optimizer's. `optimizer` is one or several. Without a `tracker` it makes one in this process that counts steps;
    pass your own for a server, a TTL or any other setting. With several ranks, all of them make this call.
    """
    optimizers = [_innermost(each) for each in optimizers_of(optimizer)]
    if not optimizers:
        raise InvalidInput("manage needs the optimizer, since its steps are the tracker's")
    if tracker is not None and not isinstance(tracker, Tracker):
        raise InvalidInput(
            f"tracker is a {type(tracker).__name__}; it must be a Tracker, or None for one in this process"
        )
    tracker = tracker or Tracker("model", "memory://", unit="step")
    Manager(model, optimizers, tracker)
    return tracker


def carries_state(optimizer: Any) -> bool:
    """Whether the optimizer's `state_dict` runs torch's hooks."""
    return type(_innermost(optimizer)).state_dict is torch.optim.Optimizer.state_dict


class Manager:
    """The hooks of one call to `manage`. The model and the optimizers keep it alive."""

    def __init__(self, model: nn.Module, optimizers: list[Any], tracker: Tracker) -> None:
        self._tracker, self._undo = tracker, list[Callable[[], object]]()
        self._found = tables = _tables_of(model, tracker.settings)
        targets = targets_of(tables, optimizers)
        for older in filter(None, (_MANAGERS[each]() for each in optimizers if each in _MANAGERS)):
            if not older._tracker._member.closed and set(map(_rows_of, older._found)).isdisjoint(map(_rows_of, tables)):
                raise InvalidInput(
                    "this optimizer is already managed with other embeddings; call manage once, with a module or a "
                    "dict that holds them all"
                )
            older.remove()
        if (
            unknown := (tracker._setup.named.get("tables") or {}).keys()
            - {table.name for table in search(model)}
            - {table.features[0] for table in tables}
        ):
            logger.warning("the tracker has settings for %s, but the model has no such table", sorted(unknown)[:10])
        tracker._managed = True
        tracker._attach(targets)
        self._mapped = [target for target in targets if isinstance(target, MappedTarget)]
        self._tables = list({table for target in targets for table in target.tables})
        self._set_rows()
        for plain in (table for table in tables if not table.mapped):
            self._undo.append(watch_plain(plain, functools.partial(self._see, plain.features[0])).remove)
        for target in self._mapped:
            watcher = functools.partial(self._see, target.table)
            target.mapped.table.late, target.mapped.map.watchers[target.mapped.number] = True, watcher
            if target.mapped.table.free < target.mapped.table.capacity and not tracker._loaded:
                tracker._member.update(untracked_rows=True)
                tracker._turnover.steps.requested = True
            target.configure(tracker.settings)
            self._undo += [handle.remove for handle in watch_gradients(target.found)]
        for module in _holders(model, tables):
            self._undo += [handle.remove for handle in watch_passes(module)]
            if tracker.unit != "step":
                self._undo.append(module.register_forward_pre_hook(Hook(tracker._time.carry), with_kwargs=True).remove)
        self._hook(optimizers)
        tracker._turnover.learn_pins()

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _set_rows(self) -> None:
        """Tell the model how many rows each table has, on all its shards together."""
        tracker, ranks = self._tracker, self._tracker._member.ranks
        own = [(t.table, t.mapped.table.capacity * t.mapped.shard[1]) for t in self._mapped]
        rows = tracker._turnover.rows | dict(sorted(pair for pairs in ranks.each(lambda: own) for pair in pairs))

        def configure() -> Any:
            named = tracker._setup.named.get("tables") or {}
            tables = {table: (named.get(table) or {}) | {"rows": count} for table, count in rows.items()}
            tracker._setup.configure({"tables": named | tables})
            return tracker.describe()

        tracker._remote.update(ranks.first(configure))
        tracker._turnover.rows, self._rows = rows, sum(rows.values())
        sizes = tracker._turnover.sizes
        self._turnovers = [(t.mapped.table, max(sizes[t.table] // t.mapped.shard[1], 1)) for t in self._mapped]

    def _hook(self, optimizers: list[Any]) -> None:
        """A table's gradient is applied by the optimizers that train it. If it is fused with one, any step will do."""
        owners = {
            t: [o for o in optimizers if t.found.weights and t.found.weights.is_trained_by(o)] for t in self._mapped
        }
        for optimizer in optimizers:
            _MANAGERS[optimizer] = weakref.ref(self)
            own = [target for target, found in owners.items() if optimizer in found or not found]
            if own or not self._mapped:
                self._undo.append(_after_step(optimizer, _disable_dynamo(functools.partial(self._step, own))))
        if carrier := next(filter(carries_state, optimizers), None):
            self._undo.append(carrier.register_state_dict_post_hook(self._save).remove)
            self._undo.append(carrier.register_load_state_dict_pre_hook(self._load).remove)

    def _see(self, table: str, ids: Array, given: Tensor, offsets: Tensor | None, real: Array | None) -> None:
        tracker = self._tracker
        times = 0 if tracker.unit == "step" else tracker._time.of(given, offsets)
        tracker._turnover.steps.lookups.append(
            (table, ids.copy(), times if real is None or isinstance(times, int) else times[real])
        )
        if len(tracker._turnover.steps.lookups) >= MAX_KEYS:
            logger.warning("%d lookups have come with no step of an optimizer that was given to manage", MAX_KEYS)
            self._observe()

    def _note_rows(self) -> None:
        """Ids that came with the weights could never be ranked, unless the tracker's state came too."""
        tracker, restored = self._tracker, [table for table, _ in self._turnovers if table.restored]
        if restored and not tracker._loaded:
            logger.warning(
                "the model came with ids, but without a tracker's state. No row is lost, but counts and ages start "
                "afresh. To resume exactly, load the optimizer's state after calling manage or, if that does not hold "
                "the tracker's, save and load tracker.state_dict() too"
            )
            tracker._member.update(untracked_rows=True)
            tracker._turnover.steps.requested = True
        for table in restored:
            table.restored = False
        tracker._loaded = False

    def _observe(self, then: Job | None = None) -> bool:
        steps = self._tracker._turnover.steps
        lookups, steps.lookups = steps.lookups, []
        return not self._tracker._member.closed and self._tracker._put(
            functools.partial(CapturedLookups, lookups), then
        )

    def _step(self, settled: list[MappedTarget], *_: object) -> None:
        tracker, steps, member = self._tracker, self._tracker._turnover.steps, self._tracker._member
        for target in settled:
            target.mapped.table.settled = target.mapped.table.lookups
        if not steps.lookups and (self._mapped or member.ranks.world == 1):  # another optimizer has ended this step
            return
        if member.closed:
            return steps.lookups.clear()
        member.current(regroup=True)
        self._note_rows()
        steps.since_round, steps.since_turnover = steps.since_round + 1, steps.since_turnover + 1
        step = member.sender.sequence + 1
        now = step if tracker.unit == "step" else tracker._time.now
        turnover, round_ = map(any, zip(*member.ranks.each(lambda: self._due(steps, step, now)), strict=True))
        if turnover:
            for table, _size in self._turnovers:
                table.arrivals = 0
            steps.since_turnover = 0
            tracker._turnover.start(self._observe)
        else:
            self._observe()
        if round_:
            steps.since_round, steps.round_time, steps.requested = 0, now, False
            tracker.evict()

    def _due(self, steps: Steps, step: int, now: int | None) -> tuple[bool, bool]:
        """Whether this rank calls for a turnover, and for a round by the policies."""
        self._tracker._setup.ownership.check()  # only rank 0 can know, and every rank must raise
        arrivals, sizes = [table.arrivals for table, _ in self._turnovers], [size for _, size in self._turnovers]
        turnover = any(map(operator.ge, arrivals, sizes)) and sum(arrivals) >= _LEAST_TURNOVER * sum(sizes)
        if (ranks := self._tracker._member.ranks).rank:
            return turnover, steps.requested
        if steps.since_turnover >= USUAL_STEPS and any(arrivals):  # a ranking goes stale, however little it is used
            sightings = sum(len(ids) for _, ids, _ in steps.lookups) * ranks.world * steps.since_turnover
            turnover |= sightings >= self._rows or steps.since_turnover >= MOST_STEPS
        return turnover, steps.round_is_due(
            map(self._tracker.settings.policy, self._tables), step, now
        ) or steps.requested

    def _save(self, _: Any, state: dict[str, Any]) -> None:
        state[STATE_KEY] = self._tracker.state_dict()

    def _load(self, _: Any, state: dict[str, Any]) -> None:
        if STATE_KEY in state:
            self._tracker.load_state_dict(state[STATE_KEY])


def _tables_of(model: nn.Module, settings: Settings) -> list[EmbeddingTable]:
    """Our modules, and the plain embeddings that have a TTL. Each follows one table, whatever features it has."""
    found = [table for table in search(model) if table.mapped or not table.managed]
    found = [table for table in found if (weight := table.weight) is None or weight.requires_grad]
    holders = Counter(name for name, _ in {(table.name, _rows_of(table)) for table in found})
    chosen: dict[object, EmbeddingTable] = {}
    names: dict[int, str] = {}
    for table in found:
        routes = {settings.table_of(feature) for feature in table.features}
        name = routes.pop() if len(routes) == 1 else table.name
        if holders[table.name] > 1 and name not in settings.tables and not table.chosen_name:
            name = table.path  # as with user.embedding and item.embedding
        name = names.setdefault(_rows_of(table), name or "embedding")
        if table.mapped or settings.policy(name).retention is not None:
            place = id(table.mapped), id(table.weights and table.weights.module), _rows_of(table)
            chosen.setdefault(place, dataclasses.replace(table, features=[name], keys=table.features))
    maps = [table.weight for table in chosen.values() if table.mapped and table.weight is not None]
    if len(set(map(id, maps))) < len(maps):
        raise InvalidInput("two modules that map ids to rows share one weight; use the same module in both places")
    if not chosen:
        raise InvalidInput(
            f"the {type(model).__name__} holds nothing to manage; use DynamicEmbedding or TrackedCollisionModule, "
            "or pass a Tracker with a TTL for plain embeddings"
        )
    return list(chosen.values())


def _rows_of(table: EmbeddingTable) -> int:
    """The same for tables that share their rows, as tied weights do."""
    weight = table.weight
    return id(table.mapped or (table.weights if weight is None else weight))


def _holders(model: Any, tables: list[EmbeddingTable]) -> list[nn.Module]:
    """The modules whose arguments may hold the features: those with a table somewhere inside."""
    roots = model.values() if isinstance(model, Mapping) else model if isinstance(model, list | tuple) else [model]
    plain = {table.weights.module for table in tables if table.weights and not table.mapped}
    return [
        module
        for root in roots
        for module in root.modules()
        if any("_mapped" in vars(inner) or inner in plain for inner in list(module.modules())[1:])
    ]


def _innermost(optimizer: Any) -> Any:
    """Lightning and Accelerate wrap an optimizer, and only the inner one knows which steps are taken."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def _after_step(optimizer: Any, hook: Callable[..., None]) -> Callable[[], object]:
    """Returns what undoes it. TorchRec's optimizers run none of torch's hooks, so their `step` is wrapped."""
    if getattr(type(optimizer).step, "hooked", False):
        return optimizer.register_step_post_hook(hook).remove  # type: ignore[no-any-return]
    step, hooks = optimizer.step, [hook]

    @functools.wraps(step)
    def hooked(_: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        for each in hooks:
            each()
        return result

    optimizer.step = types.MethodType(hooked, optimizer)
    return hooks.clear
