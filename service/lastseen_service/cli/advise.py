"""`lastseen advise`: what each TTL, and each size of table, would have done to a dataset."""

import json
from dataclasses import asdict
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from lastseen_core.errors import InvalidInput
from lastseen_core.stats.recommend import DEFAULT_BUDGET
from lastseen_core.units import parse_duration
from lastseen_service.cli.dataset_options import (
    Files,
    IdColumns,
    Nulls,
    SkipBadRows,
    Split,
    TimeColumn,
    TimeFormat,
    note_skipped,
    progress_bars,
)
from lastseen_service.cli.options import AsJson, console, parse_size, plain

if TYPE_CHECKING:
    from lastseen_service.advisor.advice import Advice
    from lastseen_service.advisor.wording import Row


def advise(
    files: Files,
    time: TimeColumn,
    ids: IdColumns,
    ttl: Annotated[
        list[str] | None, typer.Option(help="A TTL to try, such as 30d. May be repeated. Else 10m to 365d.")
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="N", help="Compare the policies in a table of this many rows. May be repeated."),
    ] = None,
    memory: Annotated[
        int | None,
        typer.Option(parser=parse_size, metavar="SIZE", help="Split this memory over the tables, such as 8GB."),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 23, metavar="N", help="A table's sightings in one training step, on all ranks."),
    ] = None,
    unit: Annotated[str, typer.Option(help="The unit of numeric times and of the answer: s, ms, us, ns, step.")] = "s",
    time_format: TimeFormat = None,
    dim: Annotated[int, typer.Option(min=1, max=1 << 20, help="Float32 weights in a row, for the memory.")] = 64,
    optimizer: Annotated[
        str, typer.Option(help="For the memory of its state: sgd, adagrad, rowwise-adagrad or adam.")
    ] = "adagrad",
    budget: Annotated[
        str, typer.Option(help="The share of sightings that may find their row evicted, as 1% or 0.01.")
    ] = f"{DEFAULT_BUDGET:.0%}",
    split: Split = None,
    nulls: Nulls = None,
    skip_bad_rows: SkipBadRows = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a self-contained HTML report.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what each TTL or table size would have done to a log, and recommend one. Needs no server."""
    from lastseen_service.advisor import advice, report
    from lastseen_service.datasets.reader import Dataset

    dataset = Dataset(
        files,
        time=time,
        ids=ids,
        unit=unit,
        time_format=time_format,
        split=split,
        nulls=nulls or (),
        skip_bad_rows=skip_bad_rows,
    )
    ttls = [parse_duration(text, unit, "--ttl") for text in ttl or []]
    share = _parse_budget(budget)
    if html and (html.is_dir() or not html.parent.is_dir()):
        raise InvalidInput(f"--html is {str(html)!r}; it must name a file in a folder that exists")
    if html and html.exists() and any(map(html.samefile, dataset.paths)):
        raise InvalidInput(f"--html is {str(html)!r}, which is the log itself; give the report another name")
    stages = ["Reading", "Measuring", "Replaying"][: 3 if rows or memory else 2]
    with progress_bars(*stages) as (reading, measuring, *replaying):
        result = advice.advise(
            dataset,
            ttls=ttls,
            dim=dim,
            budget=share,
            optimizer=optimizer,
            rows=rows or (),
            memory=memory,
            batch_size=batch_size,
            reading=reading,
            measuring=measuring,
            replaying=(replaying or [measuring])[0],
        )
    note_skipped(dataset.skipped)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        _show(result, ttls=bool(ttl) or not (result.sizes or result.split))
    if html:
        try:
            html.write_text(report.page(result, [path.name for path in dataset.paths]), "utf-8", "replace")
        except OSError as error:
            raise InvalidInput(f"--html {str(html)!r} cannot be written: {error.strerror}") from None


def _parse_budget(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise InvalidInput(f"--budget is {text!r}; it is a share of sightings, such as 1% or 0.01") from None


def _show(advice: "Advice", *, ttls: bool) -> None:
    from lastseen_service.advisor import wording

    def conclude(verdict: str, code: str) -> None:
        console.print(Text(verdict, "bold"), "", sep="\n")
        console.print(Text(indent(code, "    ")), soft_wrap=True)

    for name, table in advice.tables.items():
        console.print(Text.assemble((wording.title(name), "bold"), ": ", wording.summary(advice, table)))
        if table.events and ttls:
            console.print(_grid(wording.headings(advice), wording.rows(advice, table)))
            console.print(Text(wording.verdict(advice, table), "bold"))
            if footnote := wording.footnote(table):
                console.print(Text(footnote, "dim"))
        for size in advice.sizes.get(name, []):
            console.print("", wording.size_title(advice, size), sep="\n")
            console.print(_grid(wording.SIZE_HEADINGS, wording.size_rows(advice, table, size)))
            conclude(wording.size_verdict(advice, table, size), wording.code(advice, {name: size}))
        console.print()
    if split := advice.split:
        console.print(Text(wording.split_title(split), "bold"))
        console.print(_grid(wording.SPLIT_HEADINGS, wording.split_rows(advice, split)))
        conclude(wording.split_verdict(advice, split), wording.code(advice, split.tables))
        console.print()
    console.print(Text(wording.row_memory(advice), "dim"))


def _grid(headings: list[str], rows: list["Row"]) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        grid.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row.cells), style={"recommended": "bold green", "unjudged": "dim"}.get(row.kind))
    return grid
