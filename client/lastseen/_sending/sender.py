"""The background sender: captured batches in, acknowledged requests out, in order.

    observe -> captured -> [preparer: check, merge, split] -> ready -> [poster: send until acknowledged]

The preparer lingers, as Kafka's producer does: it lets batches pile up for a moment, unless somebody waits for them,
and they leave as one merged request. It works one request ahead of the poster, so combining overlaps with the network.
In an outage it keeps folding the backlog into the last request that is ready.

Counts stay exact because the service counts a request only if its number is above the producer's highest. So a
request that the poster has taken is never changed.
"""

import contextlib
import dataclasses
import logging
import math
import multiprocessing.util
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable

from numba.core.compiler_lock import global_compiler_lock

from lastseen._connection.model import RemoteModel
from lastseen._connection.retry import RETRY_SECONDS, Deadline, backoff
from lastseen._sending.capture import Capture
from lastseen._sending.order import OrderMonitor
from lastseen._sending.refresh import refresh
from lastseen._sending.requests import LAST_PART, Job, Request, RequestMaker, refusal, split, weight, weights
from lastseen._sending.validation import BatchValidator
from lastseen_core.batch.combine import combine
from lastseen_core.batch.sampling import Sampler
from lastseen_core.batch.sightings import EMPTY, Batch
from lastseen_core.errors import Busy, InvalidInput, LastseenError, TooLarge, Unavailable, UnknownModel
from lastseen_core.protocol.batches import Origin
from lastseen_core.stats.recommend import default_ttls

logger = logging.getLogger("lastseen")

MAX_PENDING_BYTES = 256 << 20
MAX_BLOCKED_SECONDS = 600.0
MAX_REQUEST_IDS = 1_400_000  # at 40 bytes each, with the keys, this fits a body; without scores an id takes 24

_MERGE_BYTES = 33 << 20
_POST_SECONDS = 60.0
_STALLED_SECONDS = 1.0
_ATTEMPT_SECONDS = 1.0
_LINGER_SECONDS = 0.5
_LINGER_BYTES_IN_PROCESS, _BULK_BYTES = 1 << 18, 8 << 20
_SMALL_REQUEST_IDS, _REFUSALS_BEFORE_SPLITTING = 1 << 15, 6
"""A small store may never have room for a merged request, but takes it in parts."""

if hasattr(os, "register_at_fork"):  # a child forked while the preparer loads a kernel would wait for it for ever
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)


class Sender:
    """One producer's queue of batches, and the two threads that empty it."""

    def __init__(
        self, remote: RemoteModel, order: OrderMonitor, writer: str, producer: str, sequence: int, highest: int
    ) -> None:
        """`sequence` is the last number used, and `highest` the last that the service has from this producer."""
        self.order, self.producer, self.sequence = order, producer, sequence
        self._writer = writer
        self.validator = BatchValidator(remote)
        self._remote, self.acknowledged = remote, sequence
        self._changed = threading.Condition()
        self._captured: deque[tuple[int, Capture, Job | None]] = deque()
        self._ready: deque[Request] = deque()
        self._captured_bytes = 0
        self._pending_bytes = 0  # until acknowledged; above 0 exactly while there is work
        self._refusals: deque[LastseenError] = deque(maxlen=100)
        seed, sampler = secrets.randbits(62), Sampler(default_ttls(remote.settings.unit)[0], remote.settings.partitions)
        self._maker = RequestMaker(
            remote,
            self.validator,
            order,
            highest=highest,
            most_ids=MAX_REQUEST_IDS,
            combine=lambda batches: combine(batches, remote.settings, seed, sampler),
            refuse=self._refusals.append,
        )
        self._failure: LastseenError | None = None
        self._crash: LastseenError | None = None
        self._failures, self._posting_since, self._attempting_since = 0, 0.0, math.inf
        self._posting: Request | None = None
        self._unprepared, self._hurry, self._refreshed = 0, False, sequence
        self.has_dropped = False
        self._lingers_until, self._awaited = 0.0, sequence
        self.in_bulk = False
        """Whether the trainer seldom waits for an answer. Even in this process, it then pays to merge many batches."""
        self._dropped = False
        self._retry_now = threading.Event()
        self._retiring = self._abandoned = False
        self._threads = [
            threading.Thread(target=self._run, args=(work,), name="lastseen", daemon=True)
            for work in (self._prepare, self._post)
        ]
        for thread in self._threads:
            thread.start()
        # Unlike atexit, this also runs when a multiprocessing child ends.
        self._at_exit = multiprocessing.util.Finalize(None, self._drain_at_exit, exitpriority=10)

    def put(self, capture: Capture, *, may_drop: bool = False, then: Job | None = None) -> bool:
        """Queue a batch, and say whether it was. With a full queue it waits, or in an outage `may_drop` the batch."""

        def has_room() -> bool:
            return bool(self._crash) or self._pending_bytes < MAX_PENDING_BYTES

        with self._changed:
            while may_drop and not has_room():
                if self._posting and time.monotonic() > self._posting_since + RETRY_SECONDS:
                    self._drop()
                    return False
                self._changed.wait(_ATTEMPT_SECONDS)
            self._changed.wait_for(has_room, MAX_BLOCKED_SECONDS)
            if self._crash or self._pending_bytes >= MAX_PENDING_BYTES:
                raise self._stuck(MAX_BLOCKED_SECONDS)
            self.sequence += 1
            if first := not self._captured:
                self._lingers_until = time.monotonic() + _LINGER_SECONDS
            self._captured.append((self.sequence, capture, then))
            self._awaited = self.sequence if then else self._awaited
            self._unprepared += 1
            self._captured_bytes += weight(capture.nbytes)
            self._pending_bytes += weight(capture.nbytes)
            if first or not self._lingering():  # waking the threads for each batch would cost more than a small one
                self._changed.notify_all()
        return True

    def flush(self, timeout: float, *, from_outage: bool = False) -> None:
        """With `from_outage`, time that an outage has already lasted counts, though one fresh attempt is made."""
        with self._changed:
            failures, ends = self._failures, time.monotonic() + timeout
            self._awaited = self.sequence
            self._changed.notify_all()
            self._retry_now.set()
            while self._pending_bytes and not self._crash:
                failed, until = self._failure if self._failures > failures else None, ends
                if from_outage and self._posting:
                    fresh = 0 if failed else self._attempting_since + _ATTEMPT_SECONDS
                    until = min(ends, max(self._posting_since + timeout, fresh))
                if (left := until - time.monotonic()) <= 0 or (failed and not isinstance(failed, Unavailable)):
                    break
                self._changed.wait(min(left, _ATTEMPT_SECONDS))
            if self._pending_bytes:
                raise self._stuck(timeout)

    def refresh(self, now: int | None, deadline: Deadline) -> bool:
        """Tell a model with no room for the unsent batches which of its ids they hold, so that a round spares those.

        The batches stay queued. Only if they fill half the queue are they given up, and then it returns True.
        """
        with self._changed:
            self._hurry = True
            self._changed.notify_all()
            try:
                while self._unprepared and not self._crash:
                    self._changed.wait(deadline.left)
            finally:
                self._hurry = False
            unsent = [request for request in (self._posting, *self._ready) if request]
        fresh = [request.batch for request in unsent if request.sequence > self._refreshed]
        origin = Origin(producer=self.producer, sequence=0, part=0, after=None, writer=self._writer, refresh=True)
        refresh(self._remote, [request.batch for request in unsent], fresh, origin, now, deadline)
        self._refreshed = self.sequence
        with self._changed:
            if give_up := 2 * self._pending_bytes > MAX_PENDING_BYTES and bool(self._ready):
                emptied = [dataclasses.replace(request, batch=EMPTY) for request in self._ready]
                self._pending_bytes += weights(emptied) - weights(list(self._ready))
                self._ready = deque(emptied)
        return give_up

    def settle(self, timeout: float, *, from_outage: bool = False) -> None:
        """Flush. A refusal is raised in preference to an outage."""
        try:
            self.flush(timeout, from_outage=from_outage)
        finally:
            self.raise_refusal()

    def settle_unless_full(self, timeout: float = RETRY_SECONDS) -> None:
        """Flush before a call that may be what makes room, and so goes ahead of batches that find none."""
        try:
            self.settle(min(timeout, _ATTEMPT_SECONDS), from_outage=True)
        except Busy:
            pass
        except Unavailable:
            with contextlib.suppress(Busy):
                self.settle(timeout, from_outage=True)

    def fed_tables(self) -> list[str]:
        """The tables that the batches so far have fed, even if none could be sent."""
        with self._changed:
            self._awaited = self.sequence
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._unprepared or self._posting or self._crash, _ATTEMPT_SECONDS)
        return self.validator.tables

    def raise_refusal(self) -> None:
        if self._refusals:
            raise self._refusals.popleft()

    def retire(self) -> None:
        """End the threads once all is sent."""
        with self._changed:
            self._retiring = True
            self._changed.notify_all()

    def stop(self) -> None:
        """End the threads now, whatever is pending."""
        self._abandoned = True
        self.retire()
        self._retry_now.set()
        for thread in self._threads:
            thread.join(1)
        self._at_exit.cancel()

    def _drop(self) -> None:
        """Give up a batch. The next request shows a gap, so the run finds that history was lost, and keeps its rows."""
        if not self._dropped:
            logger.warning("model %r: the queue is full, so sightings are dropped; no row is lost", self._remote.name)
        self.sequence, self._dropped, self.has_dropped = self.sequence + 1, True, True

    def _stuck(self, seconds: float) -> LastseenError:
        if self._crash:
            return self._crash
        if self._failure is not None and not isinstance(self._failure, Unavailable):
            return self._failure
        unsent, cause = self.sequence - self.acknowledged, self._failure or "the service is slow to answer"
        kind = Busy if isinstance(self._failure, Busy) else Unavailable
        return kind(f"{unsent} batches are still unsent after {seconds:g} s: {cause}")

    def _drain_at_exit(self) -> None:
        try:
            self.flush(RETRY_SECONDS)
        except LastseenError as error:
            logger.error("at exit, %s", error)
        self.stop()
        self._log_refusals()

    def _log_refusals(self) -> None:
        """For when no call is left to raise them."""
        with self._changed:
            while self._refusals:
                logger.error("%s", self._refusals.popleft())

    def _run(self, work: Callable[[], None]) -> None:
        """A thread that fails cannot say which batches it lost, so every later call raises its error."""
        try:
            work()
        except BaseException as error:
            crash = LastseenError(f"the sender has stopped with {error!r}; make a new tracker, and load a checkpoint")
            crash.__cause__ = error
            with self._changed:
                self._crash, self._abandoned = crash, True
                self._changed.notify_all()

    def _wait_for(self, work: Callable[[], object]) -> bool:
        """With the lock held. False when it is time to end."""
        self._changed.wait_for(lambda: work() or self._abandoned or (self._retiring and not self._pending_bytes))
        return bool(work()) and not self._abandoned

    def _lingering(self) -> float:
        """How much longer the captured batches wait for more."""
        enough = _BULK_BYTES if self.in_bulk else _LINGER_BYTES_IN_PROCESS
        enough = min(_MERGE_BYTES if self._remote.transport.remote else enough, MAX_PENDING_BYTES // 4)
        if not self._captured or self._captured[0][0] <= self._awaited or self._captured_bytes >= enough:
            return 0
        return 0 if self._retiring or self._hurry else max(self._lingers_until - time.monotonic(), 0)

    def _prepare(self) -> None:
        def wanted() -> bool:
            stalled = self._failure is not None or time.monotonic() > self._posting_since + _STALLED_SECONDS
            backed_up = stalled and self._captured_bytes >= _MERGE_BYTES // 2
            return bool(self._captured) and (not self._ready or backed_up or self._hurry)

        while True:
            with self._changed:
                if not self._wait_for(wanted):
                    return
                while seconds := self._lingering():
                    self._changed.wait(seconds)
                captures, taken = [], 0
                while self._captured and taken < _MERGE_BYTES:
                    captures.append(self._captured.popleft())
                    taken += weight(captures[-1][1].nbytes)
                self._captured_bytes -= taken
                requests = [self._ready.pop()] if self._ready else []
            taken += weights(requests)
            requests += [part for capture in captures for part in self._maker.validated(*capture)]
            requests = self._maker.merged(requests, self.in_bulk)
            prepared = len(captures)
            del captures
            with self._changed:
                self._unprepared -= prepared
                self._ready.extend(requests)
                self._pending_bytes += weights(requests) - taken
                self._changed.notify_all()
            del requests

    def _post(self) -> None:
        while True:
            with self._changed:
                if not self._wait_for(lambda: self._ready):
                    break
                self._posting = request = self._ready.popleft()
                self._posting_since = time.monotonic()
                self._changed.notify_all()
            parts = self._deliver(request)
            if (whole := not parts and request.part in (None, LAST_PART)) and request.then and not self._abandoned:
                request.then(request.now)
            with self._changed:
                if whole:
                    self.acknowledged = request.sequence
                self._ready.extendleft(reversed(parts))
                self._posting, self._pending_bytes = None, self._pending_bytes + weights(parts) - weights([request])
                self._changed.notify_all()
            del request, parts
        if not self._abandoned:
            self._log_refusals()
        self._at_exit.cancel()

    def _origin(self, request: Request) -> Origin:
        return Origin(
            producer=self.producer,
            sequence=request.sequence,
            part=request.part or 0,
            after=self.acknowledged or None,
            writer=self._writer,
            now=request.now,
        )

    def _deliver(self, request: Request) -> list[Request]:
        """Send it until it is acknowledged, or return parts to send in its place."""
        batch, origin, failures = request.batch, self._origin(request), 0
        divisible = request.part is None and len(batch) > _SMALL_REQUEST_IDS
        with self._changed:
            if self._dropped:
                origin["after"], self._dropped = request.sequence, False
        while not self._abandoned:
            self._retry_now.clear()
            self._attempting_since = time.monotonic()
            try:
                self._attempt(batch, origin)
                if failures:
                    logger.warning("model %r takes batches again; sending the backlog", self._remote.name)
                self._failure = None
                break
            except Exception as error:
                if isinstance(error, InvalidInput | TooLarge) or not isinstance(error, LastseenError):
                    self._refusals.append(refusal(f"the request that ends with batch {request.sequence}", error))
                    if batch is EMPTY:
                        break
                    batch = EMPTY
                    continue
                failures += 1
                self._note_failure(error, first=failures == 1 and self._failure is None)
                divisible &= isinstance(error, Busy)  # after any other failure it may have counted
            finally:
                self._attempting_since = math.inf
            if divisible and failures >= _REFUSALS_BEFORE_SPLITTING:
                self._dropped |= origin["after"] == request.sequence
                return split(request, _SMALL_REQUEST_IDS)
            self._retry_now.wait(backoff(failures))
        return []

    def _attempt(self, batch: Batch, origin: Origin) -> None:
        remote = self._remote
        try:
            receipt = remote.transport.send(batch, origin, timeout=_POST_SECONDS)
        except UnknownModel:
            remote.describe(timeout=_POST_SECONDS)
            receipt = remote.transport.send(batch, origin, timeout=_POST_SECONDS)
        if (receipt["uid"], receipt["revision"]) != remote.version:
            try:
                remote.describe(timeout=1)  # merging needs the half lives
            except Unavailable as error:
                logger.debug("the new settings cannot be read yet: %s", error)

    def _note_failure(self, error: LastseenError, *, first: bool) -> None:
        """The request is kept. An error that waiting will not mend, such as a revoked token, is also raised once."""
        with self._changed:
            if first:
                logger.warning("%s; keeping the batches and trying again", error)
            if not isinstance(error, Unavailable) and type(error) is not type(self._failure):
                self._refusals.append(error)
            self._failure, self._failures = error, self._failures + 1
            self._changed.notify_all()
