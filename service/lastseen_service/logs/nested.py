"""Parquet and JSON Lines, whose columns may lie inside records and lists."""

import json
import re
from collections.abc import Iterator
from itertools import islice

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lastseen_core.errors import InvalidInput
from lastseen_service.logs.columns import Cells, Shape, Steps, pair, resolve
from lastseen_service.logs.source import Batch, File, Source, identifier, literal, mask

JSON_START = re.compile(r'\s*(\[\s*)?\{\s*["}]')

_CELLS_PER_LIST = 64  # A guess, which only sizes the batches.
_SAMPLE_ROWS = 10_000
_LONGEST_RECORD = 1 << 24


def _cells_per_row(columns: list[Steps]) -> int:
    return sum(_CELLS_PER_LIST if None in steps else 1 for steps in columns)


class Parquet(Source):
    def __init__(self, file: File, database: duckdb.DuckDBPyConnection, wanted: list[str]) -> None:
        super().__init__(file, database)
        self._table = f"read_parquet({file.arguments(compressed=False)})"
        schema = database.sql(f"FROM {self._table} LIMIT 0").to_arrow_table().schema
        self._columns = [resolve(name, _shape(pa.struct(schema))) for name in wanted]

    def batches(self) -> Iterator[Batch]:
        roots = list(dict.fromkeys(steps[0] or "" for steps in self._columns))
        query = f"SELECT {', '.join(map(identifier, roots))} FROM {self._table}"
        for batch in self._stream(query, _cells_per_row(self._columns)):
            yield Batch(batch.num_rows, [Cells.within(batch[steps[0]], steps[1:]) for steps in self._columns])


def _shape(kind: pa.DataType) -> Shape:
    if pa.types.is_struct(kind):
        return {field.name: _shape(field.type) for field in kind}
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return [_shape(kind.value_type)]
    return str(kind)


class JsonLines(Source):
    """Also one array of records, and indented records. Every value is read as text, so no id becomes a float."""

    def __init__(self, file: File, database: duckdb.DuckDBPyConnection, wanted: list[str], start: str) -> None:
        super().__init__(file, database)
        self._by_line = not re.match(r"\s*(\[|\{\s*\n)", start)
        form = "'newline_delimited', ignore_errors = true" if self._by_line else "'auto'"
        self._table = f"read_json_objects({file.arguments()}, maximum_object_size = {_LONGEST_RECORD}, format = {form})"
        try:
            shape = self._shape(f"LIMIT {_SAMPLE_ROWS}")
            self._columns = [resolve(name, shape) for name in wanted]
            known = not any(_leaf(shape, steps) == "NULL" for steps in self._columns)
        except InvalidInput:
            known = False
        if not known:  # A sparse column may first show up late.
            shape = self._shape("")
            self._columns = [resolve(name, shape) for name in wanted]

    def batches(self) -> Iterator[Batch]:
        parsed = f"json_transform(json, {literal(json.dumps(_structure(self._columns)))})"
        query = f"SELECT {parsed} AS record, json IS NULL OR json[1] != '{{' AS broken FROM "
        query += f"(SELECT json::VARCHAR AS json FROM {self._table})"
        for batch in self._stream(query, _cells_per_row(self._columns)):
            broken = {"it is not a JSON object": np.flatnonzero(mask(batch["broken"]))}
            columns = []
            for steps in self._columns:
                cells = Cells.within(batch["record"], steps)
                if (nested := mask(pc.match_substring_regex(cells.values, r'^(\[.*\]|\{".*\})$'))).any():
                    name = ".".join(filter(None, steps))
                    rows = pair(cells, cells, batch.num_rows).rows[nested]
                    broken[f"{name!r} holds a list or a record, where other rows hold one value"] = rows
                # Python writes a missing number as NaN.
                columns.append(Cells(pc.if_else(pc.equal(cells.values, "NaN"), None, cells.values), cells.levels))
            yield Batch(batch.num_rows, columns, broken=broken)

    def place(self, row: int) -> str:
        if not self._by_line:
            return f"record {row + 1}"
        with self.file.text() as text:
            numbers = (number for number, line in enumerate(text, 1) if line.strip(" \t\n\v\f"))
            return f"line {next(islice(numbers, row, None), row + 1)}"

    def _shape(self, limit: str) -> Shape:
        records = f"SELECT json FROM {self._table} WHERE json_type(json) = 'OBJECT' {limit}"
        [(text,)] = self._database.sql(f"SELECT json_group_structure(json) FROM ({records})").fetchall()
        shape: Shape = json.loads(text or "{}")
        if not shape or not isinstance(shape, dict):
            raise InvalidInput("no line of it is a JSON object; JSON Lines has one whole object on each line")
        return shape


def _leaf(shape: Shape, steps: Steps) -> Shape:
    for step in steps:
        shape = shape[step or ""] if isinstance(shape, dict) else shape[0]
    return shape


def _structure(columns: list[Steps]) -> Shape:
    """The shape that holds just these columns, as text."""
    firsts = dict.fromkeys(steps[0] for steps in columns if steps)
    inner = {first: _structure([steps[1:] for steps in columns if steps[0] == first]) for first in firsts}
    if None in inner:
        return [inner[None]]
    return {key: shape for key, shape in inner.items() if key is not None} or "VARCHAR"
