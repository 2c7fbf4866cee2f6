"""Advice in words, the same in the terminal and in the report."""

import json
import keyword
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from lastseen_core.stats.recommend import can_judge
from lastseen_core.units import format_duration
from lastseen_service.advisor.advice import Advice, TableAdvice
from lastseen_service.advisor.sizing import Size, Split, Trial


class Row(NamedTuple):
    """One row in a table of advice, as text."""

    kind: Literal["recommended", "judged", "unjudged"]
    cells: list[str]


def title(name: str) -> str:
    return f"Column {name}" if name.isdecimal() else name


def summary(advice: Advice, table: TableAdvice) -> str:
    if not table.events:
        return "no sightings, as every id is empty"
    return f"{table.events:,} sightings of {table.distinct:,} ids over {format_duration(table.span, advice.unit)}"


def headings(advice: Advice) -> list[str]:
    return ["TTL", "Stale at end", "Peak rows", f"Memory, dim {advice.dim}", "Returns", "Share"]


def rows(advice: Advice, table: TableAdvice) -> list[Row]:
    result = []
    for outcome in table.ttls:
        judged = can_judge(outcome.ttl, table.span)
        cells = [
            format_duration(outcome.ttl, advice.unit) + ("" if judged else "*"),
            f"{outcome.stale:,}",
            f"{outcome.peak_rows:,}",
            _size(outcome.peak_rows * advice.row_bytes.total),
            f"{outcome.returns:,}",
            f"{outcome.returns / table.events:.2%}",
        ]
        chosen = outcome.ttl == table.recommended_ttl
        result.append(Row("recommended" if chosen else "judged" if judged else "unjudged", cells))
    return result


def footnote(table: TableAdvice) -> str:
    if all(can_judge(outcome.ttl, table.span) for outcome in table.ttls):
        return ""
    return "* Over half the log's length, so the log understates its returns."


def verdict(advice: Advice, table: TableAdvice) -> str:
    budget = percent(advice.budget)
    if table.verdict == "over-budget":
        return f"None of these TTLs keeps returns within {budget} of sightings. Try longer ones, or a larger --budget."
    if table.verdict == "too-short":
        return (
            f"The log is too short to tell: it can judge TTLs up to {format_duration(table.span // 2, advice.unit)}, "
            f"and none tried there keeps returns within {budget} of sightings. Use a longer log, or a larger --budget."
        )
    best = next(outcome for outcome in table.ttls if outcome.ttl == table.recommended_ttl)
    return (
        f"Recommended TTL: {format_duration(best.ttl, advice.unit)}, the shortest that keeps returns within {budget} "
        f"of sightings. It holds at most {best.peak_rows:,} rows ({_size(best.peak_rows * advice.row_bytes.total)}), "
        f"{best.peak_rows / table.distinct:.0%} of the ids."
    )


def row_memory(advice: Advice) -> str:
    row = advice.row_bytes
    return (
        f"A row takes {row.total:,} bytes: {row.weights:,} of weights, {row.optimizer:,} of {advice.optimizer} state, "
        f"{row.map} in the id map, {row.tracker} in the tracker and {row.rounds} in the rounds that it keeps."
    )


def size_title(advice: Advice, size: Size) -> str:
    sampled = f", on {size.sampled * 100:.2g}% of the ids" if size.sampled < 1 else ""
    return (
        f"With {size.rows:,} rows ({_size(advice.row_bytes.of_table(size.rows))}), "
        f"replayed in batches of {size.batch_size:,}{sampled}"
    )


SIZE_HEADINGS = ["Policy", "Admission", "Memory", "Returns", "Share"]


def size_rows(advice: Advice, table: TableAdvice, size: Size) -> list[Row]:
    return [
        Row(
            "recommended" if trial == size.best else "judged",
            [
                _policy(advice, trial),
                f"after {trial.admit_after}" if trial.admit_after else "none",
                _size(trial.bytes),
                *_returns(table, size, trial),
            ],
        )
        for trial in size.policies
    ]


def size_verdict(advice: Advice, table: TableAdvice, size: Size) -> str:
    best = size.best
    admission = f", admitting ids after {best.admit_after} sightings" if best.admit_after else ""
    tied = len({trial.returns for trial in size.policies if not trial.admit_after}) == 1 and best.returns > 0
    return (
        f"Best at {size.rows:,} rows: {_policy(advice, best)}{admission}. "
        f"{best.returns / table.events:.2%} of sightings are returns.{_ROUGH * size.rough}{_TIED * tied}"
    )


SPLIT_HEADINGS = ["Table", "Rows", "Of its ids", "Memory", "Returns", "Share"]
_TIED = " The orders all tie, perhaps because one batch fills the table; try a smaller --batch-size."
_ROUGH = " This is rough: the table is so small beside the log that its sample has few rows."


def split_title(split: Split) -> str:
    return f"The split of {_size(split.memory)} with the fewest returns"


def split_rows(advice: Advice, split: Split) -> list[Row]:
    def cells(name: str, size: Size, table: TableAdvice) -> list[str]:
        part = f"{size.rows / table.distinct:.0%}"
        return [title(name), f"{size.rows:,}", part, _size(size.best.bytes), *_returns(table, size, size.best)]

    return [Row("judged", cells(name, size, advice.tables[name])) for name, size in split.tables.items()]


def split_verdict(advice: Advice, split: Split) -> str:
    if all(size.rows >= advice.tables[name].distinct for name, size in split.tables.items()):
        return f"Every id of this log fits in {_size(split.bytes)}. Spend the rest on rows for ids still to come."
    share = split.returns / sum(table.events for table in advice.tables.values())
    rough = any(size.rough for size in split.tables.values())
    return f"These sizes take {_size(split.bytes)}. Under auto, {share:.2%} of sightings are returns.{_ROUGH * rough}"


def code(advice: Advice, sizes: Mapping[str, Size]) -> str:
    """The lines that give each table its size, under the best policy, which they share."""
    lines, taken = [], {"lastseen", "model", "optimizer", "tracker"}
    for table, size in sizes.items():
        name = re.sub(r"\W", "_", table, flags=re.ASCII)
        name = name if name[:1].isalpha() and not keyword.iskeyword(name) else f"column_{name}"
        while name in taken:
            name += "_"
        taken.add(name)
        lines.append(
            f"{name} = lastseen.DynamicEmbedding({size.rows:_}, {advice.dim}, table={_literal(table)}, sparse=True)"
        )
    if advice.optimizer == "adam":
        lines[-1] += "  # for torch.optim.SparseAdam"
    best = next(iter(sizes.values())).best
    if best.policy == "auto" and not best.admit_after:
        return "\n".join([*lines, "lastseen.manage(model, optimizer)  # a module that holds the tables"])
    settings = ", ".join(f"{key}={_literal(value)}" for key, value in best.settings.items())
    note = "  # call tracker.set_time before each batch" if best.ttl else ""
    lines.append(f'tracker = lastseen.Tracker("model", "memory://", {settings})')
    return "\n".join([*lines, f"lastseen.manage(model, optimizer, tracker){note}"])


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if str(value).isprintable() else ascii(value)


def _policy(advice: Advice, trial: Trial) -> str:
    if trial.ttl is not None:
        return f"TTL {format_duration(trial.ttl, advice.unit)}"
    return trial.policy if trial.policy == "auto" else trial.policy.upper()


def _returns(table: TableAdvice, size: Size, trial: Trial) -> list[str]:
    return [f"{'~' * (size.sampled < 1 and trial.returns > 0)}{trial.returns:,}", f"{trial.returns / table.events:.2%}"]


def percent(share: float) -> str:
    return f"{share * 100:g}%"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
