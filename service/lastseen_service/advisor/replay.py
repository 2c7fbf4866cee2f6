"""A stream of sightings, trained on by the real engine in a pool of processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from multiprocessing import forkserver
from typing import Any

import numpy as np

from lastseen_core.errors import LastseenError
from lastseen_core.limits import MAX_NAME
from lastseen_service.advisor.sample import Stream
from lastseen_service.datasets.columns import Ints

PROCESSES = min(os.cpu_count() or 1, 4)


@contextmanager
def replayers() -> Iterator[Executor]:
    """The pool. Loading torch takes seconds, so that starts at once, in the process from which they are all forked."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, f"{__package__}.training", "torch._dynamo"])  # optimizers import it
    forkserver.ensure_running()
    pool = ProcessPoolExecutor(PROCESSES, context, _end_with_parent)
    try:
        yield pool
    except BrokenExecutor:
        raise LastseenError("a process that replays the log was killed, perhaps for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()


class Replay:
    """One stream in batches. A return is a sighting that finds no row, of an id that an earlier batch had."""

    def __init__(self, table: str, stream: Stream, batch_size: int) -> None:
        self._table = table[:MAX_NAME]  # `auto` hashes ids with it, so another name would give other returns
        self._ids, steps = stream.ids, stream.places // batch_size
        self._times = stream.times - stream.times[-1]  # A model refuses a time that is in the future.
        self._ends = steps.searchsorted(np.arange(steps[-1] + 1), "right")
        self._by_id = order = stream.ids.argsort(kind="stable")
        self._firsts = np.append(True, np.diff(stream.ids[order]) != 0)
        self._known = np.empty(len(order), bool)
        self._known[order] = steps[order] > steps[order[self._firsts]][self._firsts.cumsum() - 1]
        self.distinct = int(self._firsts.sum())

    def returns(self, rows: int, settings: dict[str, Any]) -> int:
        """Train once, with a tracker of these settings. In event time, a batch has that of its last sighting."""
        from lastseen_service.advisor.training import misses

        times = self._times[(self._ends - 1).clip(0)]
        return int((misses(self._table, self._ids, self._ends, times, rows, settings) & self._known).sum())

    def longest_ttl(self, rows: int, *, admits: bool) -> int:
        """The longest TTL, to within 1%, under which the ids with a row never number over `rows`; at least 1."""
        times, low = self._times, 1
        high = int(times[-1] - times[0]) + 1
        if self._peak(high, admits) <= rows:
            return high
        while high - low > max(low // 100, 1):
            middle = max(int((low * high) ** 0.5), low + 1)
            low, high = (middle, high) if self._peak(middle, admits) <= rows else (low, middle)
        return low

    @cached_property
    def _gaps(self) -> Ints:
        """For each sighting, the gap to its id's previous one, the gap before that, and the gap to its next."""
        never, order = np.iinfo(np.int64).max, self._by_id
        before = np.where(self._firsts, never, np.diff(self._times[order], prepend=0))
        gaps = np.empty((3, len(order)), np.int64)
        gaps[:, order] = before, np.roll(before, 1), np.roll(before, -1)
        return gaps

    def _peak(self, ttl: int, admits: bool) -> int:
        """With admission, an id gets its row at its second sighting within the TTL."""
        opens, follows_opening, closes = self._gaps > ttl
        inserts = self._times[follows_opening & ~opens if admits else opens]
        expiries = self._times[closes & ~opens if admits else closes]
        return int((np.arange(1, len(inserts) + 1) - expiries.searchsorted(inserts - ttl)).max(initial=0))
