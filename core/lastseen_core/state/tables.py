"""A model's tables in one partition: what is known of each id, and how a sighting changes it.

All tables share one index, except those that keep a score: they share a second, with wider records.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lastseen_core.batch.sightings import Batch
from lastseen_core.columns import Array
from lastseen_core.index import Kernels, scores
from lastseen_core.index.base import Index, Keys, counts_of, places_of
from lastseen_core.index.staging import Stager
from lastseen_core.layout import ADMITTED, ANNOUNCED, COUNT_SHIFT, ID, LAST_SEEN, LIVE, META, SCORE, TABLE_MASK
from lastseen_core.policy.learned import Learned
from lastseen_core.policy.policies import Policies
from lastseen_core.policy.selection import scan
from lastseen_core.policy.sketch import EXACT_UP_TO
from lastseen_core.protocol.ids import Lookup
from lastseen_core.protocol.listing import Listing, listing_of
from lastseen_core.protocol.records import CHUNK_ROWS
from lastseen_core.settings import Policy, Settings
from lastseen_core.units import INT64_MIN

_MERGED_AT_ONCE = 1 << 18
"""A merge needs 32 bytes for each id beside the batch, so a large batch goes in slices."""


class Tables:
    """The ids of every table, with the tables' names, policies and pins."""

    def __init__(self, kernels: Kernels, seed: int, partition: int) -> None:
        self.device = kernels.device
        self.stager = Stager(kernels.device)
        self.numbers: dict[str, int] = {}
        self.learned = Learned()
        self.policies = Policies([], self.learned, self.device)
        self.pins: dict[str, Array] = {}
        self._kernels, self._seed, self._partition = kernels, seed, partition
        self._settings = Settings.parse({})
        self._indexes = [kernels.index(seed=seed, width=width) for width in (3, 4)]
        self._scored = np.zeros(0, bool)
        self._waiting: list[tuple[Array, Batch, bool]] = []
        self._waiting_ids = 0

    @property
    def indexes(self) -> list[Index]:
        """The plain index and the scored one, with every batch applied."""
        if self._waiting:
            self._launch()
        return self._indexes

    @property
    def nbytes(self) -> int:
        """The memory in use, less free rows, which new ids will take."""
        each = (index.nbytes - (len(index.records) - len(index)) * 8 * (index.width + 1) for index in self._indexes)
        return sum(each) + self.learned.nbytes

    def __len__(self) -> int:
        return sum(map(len, self.indexes))

    def sizes(self) -> dict[str, int]:
        plain, scored = self.indexes
        return dict(zip(self.numbers, (plain.sizes + scored.sizes)[: len(self.numbers)].tolist(), strict=True))

    def configure(self, settings: Settings) -> None:
        """A table that starts to keep a score gives each id its count's worth; one that stops forgets them."""
        plain, scored = self.indexes
        was, self._settings = self._scored, settings
        self._resolve()
        for source, target, moving in (plain, scored, self._scored & ~was), (scored, plain, was & ~self._scored):
            rows = scan(source, torch.from_numpy(moving).to(self.device))
            target.load(self._refitted(source.records[chunk], target.width) for chunk in rows.split(CHUNK_ROWS))
            source.remove(rows)
        self.compact()
        self.number(list(settings.tables))

    def policies_under(self, settings: Settings) -> Policies:
        return Policies([self._divided(settings.policy(name)) for name in self.numbers], self.learned, self.device)

    def number(self, names: Sequence[str]) -> Array:
        """The number of each table, which is created if it is new."""
        numbers = np.array([self.numbers.setdefault(name, len(self.numbers)) for name in names], np.int64)
        if len(self.numbers) > len(self._scored):
            self._resolve()
        return numbers

    def observe(self, numbers: Array, batch: Batch, counted: bool) -> None:
        """`numbers` has the table of each of the batch's keys."""
        if (scored := self._scored[numbers]).any():
            each = scored.repeat(np.diff(batch.offsets))
            self._score(numbers, batch if scored.all() else batch.take(np.flatnonzero(each)), counted)
            if scored.all():
                return
            batch = batch.take(np.flatnonzero(~each))
        for part in batch.slices(max(_MERGED_AT_ONCE, self._indexes[0].launch_size)):
            self._waiting.append((numbers, part, counted))
            self._waiting_ids += len(part) + len(numbers) + 256  # so that small batches cannot pile up without limit
            if self._waiting_ids >= self._indexes[0].launch_size:
                self._launch()

    def tracked(self, numbers: Array, batch: Batch) -> Batch:
        """The sightings of ids that are here."""
        keys = Keys(*self.stager.upload([[numbers], [batch.offsets], [batch.values]]))
        plain, scored = (index.find(keys) >= 0 for index in self.indexes)
        return batch.take(np.flatnonzero((plain | scored).cpu().numpy()))

    def seed(self, name: str, given: dict[str, Array]) -> None:
        """Raise what is known of distinct ids to at least `given`, so that doing it twice is harmless."""
        number = int(self.number([name])[0])
        policy = self.policies.each[number]
        fields = [
            given["ids"],
            given["last_seen"],
            given["count"] << COUNT_SHIFT | given["admitted"] * ADMITTED | LIVE | number,
        ]
        if policy.scored:
            enough = max(policy.show_weight, policy.admit_score or 0, 2 * (policy.min_score or 0))
            fields.append(given.get("score", np.full(len(fields[0]), enough, np.float64)).view(np.int64))
        self.load(np.stack(fields, 1), merge=True)

    def empty(self, first: Sequence[str]) -> None:
        """Forget every id. The tables stay, and these are numbered first."""
        self._waiting, self._waiting_ids, self.learned = [], 0, Learned()
        self._indexes = [self._kernels.index(seed=self._seed, width=index.width) for index in self._indexes]
        self.numbers = {name: number for number, name in enumerate(dict.fromkeys([*first, *self.numbers]))}
        self._resolve()

    def load(self, records: Array, *, merge: bool) -> None:
        """Take whole records of either width. With `merge` their ids may be here, and each larger value stays."""
        given = torch.from_numpy(records).to(self.device)
        for wide, index in enumerate(self.indexes):
            own = self._scored == wide
            if own.any():
                some = given if own.all() else given[torch.from_numpy(own).to(self.device)[given[:, META] & TABLE_MASK]]
                fitted = self._refitted(some, index.width)
                self._raise_to(index, fitted) if merge else index.load([fitted])

    def date_undated(self, now: int) -> None:
        """Give a time to the ids that came from a model with no clock."""
        for index in self.indexes:
            last_seen = index.records[:, LAST_SEEN]
            last_seen.masked_fill_(last_seen == INT64_MIN, now)

    def index_of(self, number: int) -> Index:
        return self.indexes[int(self._scored[number])]

    def find(self, number: int, ids: Array) -> Tensor:
        return self.index_of(number).find(Keys.of(number, self.stager.upload([[ids]])[0]))

    def lookup(self, name: str, ids: Array, now: int) -> Lookup:
        known: Lookup = {
            "last_seen": np.zeros(len(ids), np.int64),
            "count": np.zeros(len(ids), np.int64),
            "admitted": np.zeros(len(ids), bool),
            "found": np.zeros(len(ids), bool),
            "pinned": np.isin(ids, self.pins.get(name, ids[:0])),
        }
        if (number := self.numbers.get(name)) is not None:
            rows = self.find(number, ids)
            found, records = (rows >= 0).cpu().numpy(), self.index_of(number).records[rows[rows >= 0]]
            known["found"] = found
            known["last_seen"][found] = records[:, LAST_SEEN].cpu().numpy()
            known["count"][found] = counts_of(records[:, META]).cpu().numpy()
            known["admitted"][found] = self.policies.admitted(records).cpu().numpy()
            if self.policies.each[number].learns:
                known["rate"], times = np.zeros(len(ids)), records.new_full((len(self.numbers),), now)
                known["rate"][found] = self.learned.rates_of(records, times).cpu().numpy()
            if self._scored[number]:
                known["score"] = np.zeros(len(ids))
                known["score"][found] = scores.scores_at(records, now, self.policies.half_life[number]).cpu().numpy()
        return known

    def locate(self, listing: Listing) -> Iterator[tuple[Index, Tensor]]:
        """The rows of a listing's ids in each index."""
        columns = self.number(listing["names"]), listing["offsets"], listing["ids"]
        keys = Keys(*self.stager.upload([[column] for column in columns]))
        for index in self.indexes:
            rows = index.find(keys) if len(index) else keys.ids[:0]
            yield index, rows.index_select(0, places_of(rows >= 0))

    def pinned(self) -> list[Tensor]:
        """The pinned rows of each index."""
        if not self.pins:
            return [index.sizes[:0] for index in self.indexes]
        return [rows for _, rows in self.locate(listing_of(self.pins))]

    def evict(self, going: Sequence[Tensor], times: Sequence[int] | None) -> None:
        """Forget these rows of each index. With each table's time it is a round that `order="auto"` learns from."""
        if times is not None and len(self.learned.tables):
            self.learned.learn(self.indexes, going, np.array(times, np.int64))
            self.refresh_policies()
            for records in (i.records.index_select(0, r) for i, r in zip(self.indexes, going, strict=True) if len(r)):
                if bool((kept := self.policies.remembers.gather(0, records[:, META] & TABLE_MASK)).any()):
                    self._remember(records if bool(kept.all()) else records[kept])
        for index, rows in zip(self.indexes, going, strict=True):
            index.remove(rows)

    def sketch_unadmitted(self) -> None:
        """Move rare ids that are not admitted to the sketch, in the tables that ask for it."""

        def rare(records: Tensor) -> Tensor:
            return ~self.policies.admitted(records) & (self.learned.totals(records) <= EXACT_UP_TO)

        for index in self.indexes if self.policies.any_sketches else ():
            if len(rows := scan(index, self.policies.sketches, rare)):
                self._remember(index.records[rows])
                index.remove(rows)

    def refresh_policies(self) -> None:
        """After learning, since a table may have gained or lost its order."""
        if self.policies.ready != self.learned.ready.tolist():
            self.policies = Policies(self.policies.each, self.learned, self.device)

    def announce(self, listing: Listing) -> None:
        """Ids that a round has called admitted stay so, whatever the settings become."""
        for index, rows in self.locate(listing) if len(listing["ids"]) else ():
            index.records[:, META][rows] |= ADMITTED | ANNOUNCED

    def clamp(self, *, low: int | None = None, high: int | None = None) -> None:
        for index in self.indexes:
            last_seen = index.records[:, LAST_SEEN]
            last_seen.copy_(torch.where(index.records[:, META] != 0, last_seen.clamp(low, high), last_seen))

    def compact(self) -> None:
        """Give memory back once most of an index's rows are free."""
        for place, index in enumerate(self.indexes):
            if len(index.records) > 2 * len(index) + CHUNK_ROWS:
                smaller = self._kernels.index(seed=self._seed, width=index.width)
                smaller.reserve(len(index) + len(index) // 8)
                smaller.load(live_records(index))
                self._indexes[place] = smaller

    def _remember(self, records: Tensor) -> None:
        """The sketch has about one slot for each id of the tables that learn, and those that were asked for."""
        sizes = zip(self.sizes().values(), self.policies.each, strict=True)
        self.learned.sketch.reserve(sum(size * p.learns * 3 // 4 + (p.admit_sketch or 0) for size, p in sizes))
        self.learned.remember(records)

    def _resolve(self) -> None:
        self.learned.configure(list(self.numbers), [self._settings.policy(name).learns for name in self.numbers])
        self.policies = self.policies_under(self._settings)
        self._scored = np.array([policy.scored for policy in self.policies.each], bool)

    def _divided(self, policy: Policy) -> Policy:
        """This partition's share of the sizes: capacities add up exactly, and floors round up."""
        if (partitions := self._settings.partitions) == 1:
            return policy
        capacity = policy.capacity and (policy.capacity + self._partition) // partitions
        min_keep = policy.min_keep and -(-policy.min_keep // partitions)
        rows, admit_sketch = (size and -(-size // partitions) for size in (policy.rows, policy.admit_sketch))
        return dataclasses.replace(policy, capacity=capacity, min_keep=min_keep, rows=rows, admit_sketch=admit_sketch)

    def _refitted(self, records: Tensor, width: int) -> Tensor:
        if width <= records.shape[1]:
            return records[:, :width]
        meta = records[:, META]
        score = counts_of(meta) * self.policies.show_weight[meta & TABLE_MASK]
        return torch.cat([records, score.view(torch.int64)[:, None]], dim=1)

    def _raise_to(self, index: Index, records: Tensor) -> None:
        """Find or insert distinct ids, and keep the larger of each value and every flag."""
        given, last_seen = records[:, META], records[:, LAST_SEEN].contiguous()
        tables, scored = given & TABLE_MASK, index.width > SCORE
        keys = Keys(tables, torch.arange(len(records) + 1, device=self.device), records[:, ID].contiguous())
        rows = index.merge(keys, None if scored else last_seen, 0)
        meta = index.records[:, META]
        flags = (meta[rows] | given) & ((1 << COUNT_SHIFT) - 1)
        meta[rows] = torch.maximum(counts_of(meta[rows]), counts_of(given)) << COUNT_SHIFT | flags
        if scored:
            kept = scores.advance(index.records, rows, last_seen, self.policies.half_life[tables])
            stored = scores.stored_scores(index.records)
            stored[rows] = torch.maximum(stored[rows], kept * scores.stored_scores(records))

    def _launch(self) -> None:
        numbers, batches, counted = zip(*self._waiting, strict=True)
        starts = np.cumsum([0, *map(len, batches)])
        offsets = [batch.offsets[:-1] + start for batch, start in zip(batches, starts, strict=False)]
        columns = [list(numbers), [*offsets, starts[-1:]], [b.values for b in batches], [b.times() for b in batches]]
        if not all(counted) or any(batch.counts is not None for batch in batches):
            columns.append([b.occurrences() if c else np.zeros(len(b), np.int64) for _, b, c in self._waiting])
        tables, bounds, ids, timestamps, *counts = self.stager.upload(columns)
        self._indexes[0].merge(Keys(tables, bounds, ids), timestamps, counts[0] if counts else 1)
        self._waiting, self._waiting_ids = [], 0

    def _score(self, numbers: Array, batch: Batch, counted: bool) -> None:
        columns = [numbers, batch.offsets, batch.values, batch.times()]
        tables, offsets, ids, timestamps, *counts = self.stager.upload(
            [[column] for column in columns + [batch.occurrences()] * (counted and batch.counts is not None)]
        )
        index, keys, policies, sizes = (
            self._indexes[1],
            Keys(tables, offsets, ids),
            self.policies,
            np.diff(batch.offsets),
        )
        each = [policies.each[n] for n in numbers]
        gains = np.repeat([policy.show_weight * counted for policy in each], sizes).astype(np.float64, copy=False)
        if batch.counts is not None or batch.value_shows is not None:
            gains *= batch.shows()
        if counted and batch.value_clicks is not None:
            gains += np.repeat([policy.click_weight for policy in each], sizes) * batch.value_clicks
        scored = torch.from_numpy(gains).to(self.device), policies.half_life
        rows = index.merge_scored(keys, timestamps, counts[0] if counts else int(counted), *scored)
        if any(policy.admit_score is not None for policy in each):
            enough = scores.stored_scores(index.records)[rows] >= policies.admit_score[keys.table_per_id()]
            index.records[:, META][rows[enough]] |= ADMITTED


def live_rows(index: Index, start: int) -> Tensor:
    """The live records of the chunk that starts at this row. They may share the index's memory."""
    chunk = index.records[start : start + CHUNK_ROWS]
    return chunk if len(index) == len(index.records) else chunk[chunk[:, META] != 0]


def live_records(index: Index) -> Iterator[Tensor]:
    """Every live record, a chunk at a time."""
    return filter(len, (live_rows(index, start) for start in range(0, len(index.records), CHUNK_ROWS)))
