"""The trainer's side of lastseen."""

import functools
import logging
import os
import secrets
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from lastseen._capture import Capture
from lastseen._cursor import Cursor, nothing
from lastseen._follower import Follower
from lastseen._options import ModelOptions, as_json
from lastseen._ranks import Ranks
from lastseen._reader import Ids, Reader, as_ids, as_time
from lastseen._remote import PATIENCE, Remote, chunks
from lastseen._results import Evictions
from lastseen._run import Decision, Report, Run
from lastseen._sender import MAX_BLOCKED_SECONDS, Sender
from lastseen._transport import connect, persist
from lastseen_core.batch import EMPTY
from lastseen_core.columns import Array
from lastseen_core.errors import InvalidInput, LastseenError, Unavailable
from lastseen_core.units import INT64_MAX
from lastseen_core.wire import Document

logger = logging.getLogger("lastseen")

_CLOSE_SECONDS = 60.0


class Tracker(Reader):
    """Tells a model which ids training sees, and learns which to evict. Call it from one thread.

    Under `torch.distributed`, every rank of `group` must make the tracker and call `evict`. Nothing else is collective.

    `url` falls back to LASTSEEN_URL and then to http://127.0.0.1:8470; "memory://" runs the engine in this process.
    The settings given are merged into the model's, and `reset` empties it first. `producer` names the run, so that
    feeding the same batches again without a checkpoint adds to no count.
    """

    _run: Run

    def __init__(
        self,
        model: str,
        url: str | None = None,
        *,
        token: str | None = None,
        reset: bool = False,
        group: Any = None,
        producer: str | None = None,
        **settings: Unpack[ModelOptions],
    ) -> None:
        super().__init__(Remote(connect(model, url, token)))
        if producer is not None and not 0 < len(producer) <= 160:
            raise InvalidInput(f"producer has {len(producer)} characters; it needs 1 to 160")
        self._group, self._pid, self._closed = group, os.getpid(), False
        self._ranks = self._current_ranks()
        self._pins: dict[str, set[int]] = {}

        def join() -> tuple[str, Document]:
            description = self._remote.configure(as_json(settings), reset=reset)
            return producer or secrets.token_hex(8), self._describe_run(producer) if producer else description

        run, description = self._ranks.first(join)
        self._remote.learn(description)
        step = max(description["clock"] or 0, 0) if self.unit == "step" else 0
        self._start(Run(run, Cursor.latest(description), step), 0, description)

    def observe(
        self, features: Any, *, timestamps: Any = None, sample_timestamps: Any = None, clicks: Any = None
    ) -> None:
        """Record one batch, and return at once. If an earlier batch was refused, this raises after taking its own.

        `features` is a keyed jagged tensor, or a dict of id tensors whose first dimension is the sample. `timestamps`
        has one per id or is one number; `sample_timestamps` and `clicks` have one per sample. With `unit="step"` and
        neither argument, the call itself is the time.
        """
        sender = self._current_sender(regroup=True)
        step = self._run.first_step + sender.sequence + 1 if self.unit == "step" else None
        sender.put(Capture(features, timestamps, sample_timestamps, clicks, step))
        sender.raise_refusal()

    def evict(self, now: int | None = None, force: bool = False, *, timeout: float = PATIENCE) -> Evictions:
        """Commit a round, apply it to what is attached, and return it. Collective: every rank gets the same answer.

        `now` defaults to the newest timestamp of the latest batch, on the rank that is furthest behind. Rounds that
        this run has missed are included. In an outage, or under the clock rule, the answer is empty and has a `reason`.
        """
        sender, deadline = self._current_sender(regroup=True), time.monotonic() + timeout

        def report() -> Report:
            try:
                sender.flush(timeout, from_outage=True)
            finally:
                sender.raise_refusal()
            return Report(sender.producer, sender.sequence, sender.screen.now if now is None else as_time(now))

        try:
            reports = self._ranks.each(report)
            request = {"now": min((r.now for r in reports if r.now is not None), default=None), "force": force}
            attempt = functools.partial(self._run.decide, self._remote, reports, request, secrets.token_hex(16))
            decision = self._ranks.first(lambda: persist(attempt, max(deadline - time.monotonic(), timeout / 10)))
            self._remote.learn(decision.description)
            if decision.lost:
                self._repair(decision, reports)
            else:
                self._run = self._run.advanced(decision, reports)
            tables, at, reason = nothing(self._remote.tables) | decision.tables, decision.now, decision.reason
        except Unavailable as error:
            tables, at, reason = nothing(self._remote.tables), None, str(error)
        if reason:
            level = logging.INFO if sender.sequence <= self._run.seen and sender.sequence else logging.WARNING
            logger.log(level, "no round was started for model %r: %s", self._remote.name, reason)
        return self._apply(Evictions(tables, at, self._run.cursor.round, reason))

    def configure(self, **settings: Unpack[ModelOptions]) -> None:
        """Change settings while running. `None` turns one off."""
        self._settle()
        self._remote.configure(as_json(settings))

    def pin(self, table: str, ids: Ids) -> None:
        """Never evict these ids, such as padding, whether or not they have been seen yet."""
        self._pins.setdefault(table, set()).update(self._change("pin", table, ids).tolist())

    def unpin(self, table: str, ids: Ids) -> None:
        self._pins.get(table, set()).difference_update(self._change("pin", table, ids, pinned=False).tolist())

    def seed(self, table: str, ids: Ids, *, now: int | None = None) -> None:
        """Track a pretrained model's ids as admitted and seen at `now`: by default the clock, or its first reading."""
        self._change("seed", table, ids, now=as_time(now))

    def remove(self, table: str, ids: Ids) -> None:
        """Forget these ids now. They make a round, which the next `evict` returns and followers read."""
        self._settle()
        for some in chunks(as_ids(ids)):
            self._remote.call("remove", {"table": table, "ids": some}, key=secrets.token_hex(16))

    def follower(self) -> Follower:
        """A follower of this very model, which also works for memory://."""
        return Follower(self._remote.name, self._remote.transport)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every batch so far is durable: by default for up to ten minutes."""
        sender = self._current_sender()
        try:
            sender.flush(MAX_BLOCKED_SECONDS if timeout is None else timeout)
        finally:
            sender.raise_refusal()

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return a few numbers and names to save with the weights. They are equal on every rank."""
        try:
            if not self._closed:
                self.flush(PATIENCE)
        except Unavailable as error:
            logger.warning("%s; a run resumed from this state will notice if they never arrive", error)
        return self._run.state(self._ranks.world, self._sender.sequence)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, on any number of ranks."""
        run = Run.from_state(state)
        self.flush(PATIENCE)
        description = self._describe_run(run.id)
        heard = description["producers"]
        saved = [heard.get(run.producer(state["world"], rank), {"sequence": 0}) for rank in range(state["world"])]
        self._sender.stop()
        self._start(run, state["step"], description)
        if state["world"] != self._ranks.world and all(known["sequence"] >= state["step"] for known in saved):
            self._mark()

    def close(self, timeout: float = _CLOSE_SECONDS) -> None:
        """Flush and stop. If batches cannot be sent in time this raises, and may be called again."""
        if not self._closed:
            try:
                self._current_sender().flush(timeout)
                self._closed = True
                self._sender.stop()
            finally:
                self._sender.raise_refusal()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close(_CLOSE_SECONDS if kind is None else 2)
        except LastseenError as error:
            if kind is None:
                raise
            self._sender.stop()
            logger.error("while closing after another error: %s", error)

    def _settle(self) -> None:
        sender = self._current_sender()
        try:
            sender.flush(_CLOSE_SECONDS, from_outage=True)
        finally:
            sender.raise_refusal()

    def _change(self, operation: Any, table: str, ids: Ids, **more: object) -> Array:
        self._settle()
        self._remote.for_ids(operation, table, array := as_ids(ids), **more)
        return array

    def _describe_run(self, run: str) -> Document:
        return persist(lambda timeout: self._remote.describe(f"{run}/", timeout=timeout), PATIENCE)

    def _start(self, run: Run, sequence: int, description: Document, producer: str | None = None) -> None:
        highest = {name: known["sequence"] for name, known in description["producers"].items()}
        producer = producer or run.producer(self._ranks.world, self._ranks.rank)
        run.seen, self._run = max(highest.values(), default=0), run
        self._sender = Sender(
            self._remote, producer, sequence=sequence, highest=highest.get(producer, 0), clock=description["clock"]
        )
        weakref.finalize(self, _retire, weakref.ref(self._sender), os.getpid())

    def _current_ranks(self) -> Ranks:
        ranks = Ranks.current(self._group)
        if ranks.world > 1 and not self._remote.transport.remote:
            raise InvalidInput(
                f"memory:// cannot be shared by {ranks.world} ranks; run `lastseen serve` and give its url"
            )
        return ranks

    def _current_sender(self, *, regroup: bool = False) -> Sender:
        """A forked child gets a sender of its own, and a tracker made before its process group joins it."""
        if self._closed:
            raise InvalidInput("this tracker is closed")
        if os.getpid() != self._pid:
            self._pid, self._ranks, self._group = os.getpid(), Ranks(), _FORKED
            self._run.first_step += self._sender.sequence
            self._start(self._run, 0, {"producers": {}, "clock": None}, f"{self._run.id}/{secrets.token_hex(8)}")
        if regroup and self._group is not _FORKED and self._ranks.world < (ranks := self._current_ranks()).world:
            state, self._ranks = self.state_dict(), ranks
            self.load_state_dict(ranks.first(lambda: state))
        return self._sender

    def _mark(self) -> None:
        """Tell the service that this producer has got this far, so that it finds no batches missing."""
        origin = {"producer": self._sender.producer, "sequence": self._sender.sequence, "part": 0, "after": None}
        persist(lambda timeout: self._remote.transport.send(EMPTY, origin, timeout=timeout), PATIENCE)

    def _repair(self, decision: Decision, reports: Sequence[Report]) -> None:
        """After lost history, drop no row: seed the rows held, and wait one TTL for those that cannot be listed."""
        now = max((report.now for report in reports if report.now is not None), default=None)
        if now is None and any(report.sequence for report in reports):
            return  # a run just resumed does not know its time until it has observed

        def seed() -> set[str]:
            listed, unlisted = set[str](), set[str]()
            for target in self._targets:
                (unlisted if (held := target.held()) is None else listed).update(target.tables)
                for table, ids in (held or {}).items():
                    self._remote.for_ids("seed", table, as_ids(ids), now=now)
            for table, pinned in self._pins.items():
                self._remote.for_ids("pin", table, as_ids(list(pinned)))
            self._mark()
            return set(self._remote.tables) - listed | unlisted

        unlisted = set[str]().union(*self._ranks.each(seed))
        horizons = [self.settings.policy(table).horizon for table in (unlisted if self._targets else [None, *unlisted])]
        self._run = self._run.advanced(decision, reports)
        remedy = "seeded the rows that are attached"
        if now is not None and (waits := [horizon for horizon in horizons if horizon is not None]):
            self._run.quiet_until = min(now + max(waits), INT64_MAX)
            remedy = f"no round starts until now is past {self._run.quiet_until}, as not every row can be listed"
        logger.warning(
            "model %r lost history (%s); no row is dropped, and %s", self._remote.name, decision.reason, remedy
        )


_FORKED = object()


def _retire(reference: "weakref.ref[Sender]", pid: int) -> None:
    if os.getpid() == pid and (sender := reference()):
        sender.retire()
