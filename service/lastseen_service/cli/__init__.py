"""The `lastseen` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from lastseen_core.errors import LastseenError
from lastseen_service.cli import advise, demo, ingest, reads, servers, transfer

app = typer.Typer(
    help="Track when embedding ids were last seen, and learn which to evict.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"lastseen {version('lastseen')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


for panel, commands in {
    "Start here": [demo.demo, advise.advise],
    "Run the service": [servers.serve, servers.gateway, servers.worker],
    "Work with a model": [ingest.ingest, reads.candidates, reads.evict, reads.ages, reads.explain],
    "Copy a model": [transfer.export, transfer.import_],
}.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)  # type: ignore[type-var]


def main() -> None:
    try:
        app(prog_name="lastseen")
    except LastseenError as error:
        sys.exit(f"lastseen: {error}")
