"""The operations that read the rounds' ids in order to explain them."""

import numpy as np

from lastseen_core.columns import Array
from lastseen_core.errors import HistoryLost, InvalidInput
from lastseen_core.policy.causes import CAUSES, Cause
from lastseen_core.protocol.explanations import CountLosses, Eviction, Explain, Losses, PartitionExplanation
from lastseen_core.protocol.listing import Listing, by_table
from lastseen_core.protocol.log import Handlers
from lastseen_core.protocol.rounds import ListCandidates
from lastseen_core.state.model import Model

HANDLERS: Handlers = {}


@Explain.handler(HANDLERS)
def explain(model: Model, operation: Explain) -> PartitionExplanation:
    """The rounds are read from the latest back, until every id that is not tracked has been found."""
    table, ids = operation.table, operation.ids
    tracked = model.tables.lookup(table, ids, model.now or 0)["found"]
    going: dict[int, Cause] = {}
    if tracked.any():
        listing = model.candidates(ListCandidates(operation.now, table, stopped=operation.stopped)).listing()
        going = {id_: cause for id_, cause, _ in _listed(listing, table, ids)}
    missing, gone = ids[~tracked], dict[int, Eviction]()
    for summary in reversed(model.rounds.summaries):
        if not len(missing) or summary.round < model.rounds.first_kept:
            break
        if any(summary.causes):
            for id_, cause, last_seen in _listed(model.stored_round(summary)["evicted"], table, missing):
                gone[id_] = Eviction(round=summary.round, now=summary.now, cause=cause, last_seen=last_seen)
                missing = missing[missing != id_]
    each = ids.tolist()
    return {"next": [*map(going.get, each)], "evicted": [*map(gone.get, each)], "first_kept": model.rounds.first_kept}


@CountLosses.handler(HANDLERS)
def count_losses(model: Model, operation: CountLosses) -> Losses:
    rounds = model.rounds
    if operation.round is None and not rounds.latest:
        return {"tables": {}}
    number = rounds.latest if operation.round is None else operation.round
    if not 0 < number <= rounds.latest:
        raise InvalidInput(f"round is {number}, but rounds count from 1 and the model has had {rounds.latest}")
    if number < rounds.first_kept or (summary := rounds.summary(number)) is None:
        raise HistoryLost(f"round {number} is no longer kept; the first that is kept is {rounds.first_kept}")
    tables = by_table([model.stored_round(summary)["evicted"]])
    counts = {name: np.bincount(own["causes"]).tolist() for name, own in tables.items() if len(own["ids"])}
    return {"tables": {name: {CAUSES[at]: n for at, n in enumerate(own) if n} for name, own in counts.items()}}


def _listed(listing: Listing, table: str, ids: Array) -> list[tuple[int, Cause, int]]:
    """Those of a table's ids that a listing has, each with its cause and last seen."""
    if table not in listing["names"]:
        return []
    number = listing["names"].index(table)
    start, stop = listing["offsets"][number : number + 2].tolist()
    places = (start + np.flatnonzero(np.isin(listing["ids"][start:stop], ids))).tolist()
    return [(int(listing["ids"][at]), CAUSES[listing["causes"][at]], int(listing["last_seen"][at])) for at in places]
