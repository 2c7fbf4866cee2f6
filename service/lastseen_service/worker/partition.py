"""One partition of one model, for as long as one lease lasts: recover it, then follow its log.

There are no threads or timers here. The worker supplies them, and the fault simulation supplies its own.
"""

import functools
import logging
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lastseen_core import snapshot, wire
from lastseen_core.entry import READS, Entry, Registration
from lastseen_core.errors import Conflict, Damaged, HistoryLost, InvalidInput, LastseenError
from lastseen_core.index import Kernels
from lastseen_core.model import Model
from lastseen_core.wire import Document
from lastseen_service import journal
from lastseen_service.journal import Header, Status
from lastseen_service.stores.base import Log, Store, Stored
from lastseen_service.worker.lease import Displaced, Lease
from lastseen_service.worker.vault import Mark, Vault

logger = logging.getLogger("lastseen.worker")

_ENTRIES_AT_ONCE = 256
_BYTES_AT_ONCE = 2 << 20


class Witness(NamedTuple):
    """The last change that a worker applied. If the log no longer holds it, the store went back."""

    mark: Mark
    round: int

    def testify(self, log: Log) -> None:
        """Tell every partition, through the log, if history was lost."""
        found = log.read(self.mark.position - 1, 1)
        if not found or (found[0].position == self.mark.position and found[0].token != self.mark.token):
            logger.error("the store went back: it lost log entry %d and perhaps more", self.mark.position)
            journal.append(log, journal.new_token(), Entry("rewound", {"past": self.round}, 0, "{}"), [])


class Partition:
    def __init__(self, store: Store, registration: Registration, lease: Lease, kernels: Kernels) -> None:
        self._store, self._log, self._number = store, lease.log, lease.partition
        self._partitions = registration.settings.partitions
        self._vault = Vault(lease, registration.uid, self._partitions)
        name = journal.status_name(self._number)
        self._answered = Status.unseal(self._log.values([name]).get(name)).position
        self._unsent: tuple[str, bytes] | None = None
        self.witness: Witness | None = None
        self.model, self.mark = self._recover(kernels)
        self._saved = self.mark

    @property
    def unsaved(self) -> int:
        """The weight of the log since the last snapshot, per partition."""
        return (self.mark.applied - self._saved.applied) // self._partitions

    @property
    def snapshot_bytes(self) -> int:
        return self._vault.snapshots[0].nbytes

    def step(self, wait: float = 0) -> Iterator[None]:
        """Apply the entries that are there, yielding after each. After `Unavailable` it is safe to call again."""
        self._send()
        entries = self._log.read(self.mark.position, _ENTRIES_AT_ONCE, wait)
        if [stored[:2] for stored in self._log.read(self.mark.position - 1, 1)] != [self.mark[:2]]:
            raise Displaced(f"log entry {self.mark.position} is no longer the one that was applied")
        for stored, header, body in self._with_bodies(entries):
            outcome = self._apply(stored, header, body)
            self.mark = Mark(stored.position, stored.token, self.mark.applied + header.weight)
            if header.entry.operation not in READS:
                self.witness = Witness(self.mark, self.model.rounds.latest)
            if header.wants_reply and stored.position > self._answered:
                self._unsent = journal.reply_name(stored.token, self._number), journal.seal_reply(outcome)
                self._send()
            yield

    def begin_snapshot(self) -> Callable[[], None]:
        """Capture the model now. The result stores it, and may run in another thread while `step` goes on."""
        self._saved = self.mark
        return functools.partial(self._vault.save, self.mark, *snapshot.capture(self.model))

    def _send(self) -> None:
        if self._unsent:
            self._store.reply(*self._unsent)
            self._unsent = None

    def _recover(self, kernels: Kernels) -> tuple[Model, Mark]:
        while True:
            saved, *older = self._vault.snapshots
            model = Model(kernels, self._vault, seed=secrets.randbits(62), partition=self._number)
            try:
                if saved.blobs:
                    documents = self._vault.load(saved)
                    snapshot.restore(model, next(documents), documents)
                return model, saved.mark
            except Damaged as error:
                if not older:
                    raise
                logger.error("%s; recovering from the snapshot before it", error)
                self._vault.snapshots = older

    def _with_bodies(self, entries: list[Stored]) -> Iterator[tuple[Stored, Header, bytes | None]]:
        """Fetch bodies in few calls, but never many bytes at once."""
        group: list[tuple[Stored, Header]] = []
        for stored in entries:
            group.append((stored, Header.unseal(stored)))
            size = sum(header.bodies[self._number] for _, header in group if header.bodies)
            if stored is entries[-1] or size > _BYTES_AT_ONCE or len(group) == 32:
                names = [stored.token for stored, header in group if header.bodies]
                bodies = dict(zip(names, self._log.get(self._number, names), strict=True))
                yield from ((stored, header, bodies.pop(stored.token, None)) for stored, header in group)
                group = []

    def _apply(self, stored: Stored, header: Header, body: bytes | None) -> Document | LastseenError:
        entry, reads = header.entry, header.entry.operation in READS
        if reads and stored.position <= self._answered:
            entry, arrays = entry._replace(operation="nothing", arguments={}), {}
        else:
            arrays = wire.unseal(body, f"the body of log entry {stored.position}") if header.bodies else {}
        try:
            return self.model.apply(entry, arrays)
        except (Conflict, HistoryLost, InvalidInput, Damaged) as refusal:
            if not header.wants_reply or (isinstance(refusal, Damaged) and not reads):
                raise
            return refusal
