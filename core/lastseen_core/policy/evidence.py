"""The evidence of `order="auto"`: each class's sightings and exposures, and the rates that follow from them.

It is indexed by the table's place, by SIGHTINGS or EXPOSURES, by age and by count.
"""

from typing import Any

import numpy as np

from lastseen_core.index.intrinsics import inline, kernel
from lastseen_core.layout import AGES, CLASSES, COUNTS

SIGHTINGS, EXPOSURES = range(2)
TRIALS = AGES - 1
"""No age has this class. It holds how many of the first to go were seen again: by the rates, and by age alone."""

_DECAY = 0.98
_NEGLIGIBLE = 1e-3
_PRIOR_EXPOSURES = 20.0
_LEAST_EXPOSURES = 500


@kernel
def add_round(evidence: Any, cells: Any, sightings: Any, trials: Any) -> None:
    """Each round weighs the same, however long it was: short ones, which come when tastes change, matter most."""
    sums = np.zeros((len(evidence), 2, CLASSES), np.int64)  # whole numbers, which add up alike in any order
    totals = np.zeros((len(evidence), 2), np.int64)
    for at in range(len(cells)):
        place, cell = divmod(cells[at], CLASSES)
        for kind, more in enumerate((sightings[at], 1)):
            sums[place, kind, cell] += more
            totals[place, kind] += more
    for place in range(len(evidence)):
        for kind in range(2 if totals[place, SIGHTINGS] else 0):  # a round with no traffic says nothing
            scale = totals[place, EXPOSURES] / totals[place, kind]
            for age in range(AGES):
                for count in range(COUNTS):
                    added = sums[place, kind, age * COUNTS + count] * scale
                    added = trials[place, kind] if age == TRIALS and not count else added
                    value = evidence[place, kind, age, count] * _DECAY + added
                    evidence[place, kind, age, count] = value if value >= _NEGLIGIBLE else 0


@inline
def _shrunk(sightings: float, exposures: float, expected: float) -> float:
    return (sightings + _PRIOR_EXPOSURES * expected) / (exposures + _PRIOR_EXPOSURES)


@kernel
def estimate(evidence: Any, rates: Any) -> Any:
    """Fill the rates of the tables that have enough evidence, and say which those are.

    A class with few exposures is taken to be like others of its age and others of its count. An age with few is taken
    to be like all that are older, and a count like all that are lower. A higher count never has a lower rate.
    """
    enough, age_rates, count_rates = np.zeros(len(evidence), np.bool_), np.empty(AGES), np.empty(COUNTS)
    for place in range(len(evidence)):
        own, by_age, by_count = evidence[place], np.zeros((2, AGES)), np.zeros((2, COUNTS))
        for kind in range(2):
            for age in range(TRIALS):
                for count in range(COUNTS):
                    by_age[kind, age] += own[kind, age, count]
                    by_count[kind, count] += own[kind, age, count]
        sightings = exposures = highest = 0.0
        for count in range(COUNTS):
            seen, exposed = by_count[SIGHTINGS, count], by_count[EXPOSURES, count]
            sightings, exposures = sightings + seen, exposures + exposed
            count_rates[count] = highest = max(highest, _shrunk(seen, exposed, sightings / (exposures + 1)))
        sightings = exposures = 0.0
        for age in range(TRIALS - 1, -1, -1):
            seen, exposed = by_age[SIGHTINGS, age], by_age[EXPOSURES, age]
            sightings, exposures = sightings + seen, exposures + exposed
            age_rates[age] = _shrunk(seen, exposed, sightings / (exposures + 1))
        enough[place], scale = exposures >= _LEAST_EXPOSURES, exposures / max(sightings, 1)
        for age in range(TRIALS if enough[place] else 0):
            for count in range(COUNTS):
                expected = age_rates[age] * count_rates[count] * scale
                rates[place, age, count] = _shrunk(own[SIGHTINGS, age, count], own[EXPOSURES, age, count], expected)
    return enough
