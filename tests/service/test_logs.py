"""The files of a log: their forms, columns and rows."""

import gzip
import json
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from lastseen_core.errors import InvalidInput
from lastseen_core.text_ids import text_id
from lastseen_service.datasets import reader, source
from lastseen_service.datasets.reader import Dataset
from tests.service.logs import ROWS, T, read, sightings

CSV = f"item,note,ts\n7,a,{T}\n8,b,{T + 1}\n7,c,{T + 2}\n"

BARE = CSV.partition("\n")[2]


def forms(text):
    return {
        "plain": text,
        **{f"separator {s!r}": text.replace(",", s) for s in (";", "\t", "|", "::", " ", "\x01", ", ")},
        "crlf": text.replace("\n", "\r\n"),
        "cr": text.replace("\n", "\r"),
        "mixed line ends": text.replace("\n", "\r\n", 2),
        "no last line end": text.rstrip(),
        "bom": "\ufeff" + text,
        "gzip": gzip.compress(text.encode()),
        "zstd": pa.compress(text.encode(), "zstd", asbytes=True),
        "title": "Clicks of 2023, by shop\n\n" + text,
        "padded title": "Clicks of 2023,,\n,,\n" + text,
        "quoted title": '"Clicks" of May\n' + text,
        "comments": "# Exported: 2023-11-14 10:00\n# item\n" + text,
        "excel hint": "sep=;\n" + text.replace(",", ";"),
        "empty rows": text.replace("\n8", "\n\n8") + ",,\n,,\n\n",
        "row of spaces": text.replace("\n8", "\n  \n8"),
        "trailing separators": text.replace("\n", ",\n"),
        "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
        "separator and line end in a cell": text.replace(",b,", ',"x,\n""y""",'),
        "loose quotes": text.replace(",b,", ',"Weird" Al,').replace(",c,", ',5" disk,'),
        "other separators in a cell": text.replace(",a,", ",a|b;c,").replace(",b,", ",a|b;c,").replace(",c,", ",|;,"),
        "latin-1 in another column": text.replace(",b,", ",\xe9,").encode("latin-1"),
    }


@pytest.mark.parametrize("form", forms(CSV))
def test_every_form_of_csv_gives_the_same_sightings(write, form):
    log = Dataset([write(forms(CSV)[form])], time="ts", ids=["item"])
    assert sightings(log) == ROWS
    assert not log.skipped.empty_ids.total()
    assert read(write(forms(CSV)[form]), "1", "3") == ROWS
    assert read(write(forms(BARE)[form]), "1", "3") == ROWS


@pytest.mark.parametrize("header", [" ITEM ,x,Ts", "item:token,x,ts:float", "item,Item,ts", 'item,"two\nlines",ts'])
def test_names_match_loosely_but_exact_ones_first(write, header):
    assert read(write(f"{header}\n{BARE}")) == ROWS


def test_header_that_pandas_numbered_is_no_sighting(write):
    assert read(write(f"0,1,2\n{BARE}"), "1", "3") == ROWS


@pytest.mark.parametrize(
    ("content", "item", "cause"),
    [
        (CSV, "user", "no column 'user'; give one of 'item', 'note', 'ts'"),
        (CSV, "4", "no column 4"),
        (CSV, "0", "numbered from 1"),
        (CSV.replace("item,note", "Item,ITEM"), "item", "either of 'Item' and 'ITEM'"),
        ([{"ts": T, "events": [{"aid": 1}]}], "events", "give one of 'ts', 'events.aid'"),
        (CSV.encode("utf-16"), "item", "neither UTF-8 text nor Parquet"),
        (CSV.replace("8,", "\xe9,").encode("latin-1"), "item", "line 3 is not UTF-8"),
        (gzip.compress(CSV.replace("8,", "\xe9,").encode("latin-1")), "item", "line 3 is not UTF-8"),
        (CSV.replace("note", "\xe9").replace("8,", "\xe9,").encode("latin-1"), "item", "line 3 is not UTF-8"),
        (f"item,a,b,ts\n7,a,\xe9,{T}\n\xe9,a,b,{T}\n".encode("latin-1"), "item", "line 3 is not UTF-8"),
        (CSV.replace(",b,", ',"b,'), "item", "line 3 opens a quote"),
        (CSV.replace(",a,", ',"a,').replace(",c,", ',"c",'), "item", "line 2 opens a quote"),
        (CSV.replace(",b,", r',"5\" disk",'), "item", "line 3 opens a quote"),
        (CSV.replace(",", " ").replace(" a ", "  a "), "item", "runs of spaces"),
        (gzip.compress(CSV.encode())[:-12], "item", "cannot be read"),
        (b"PAR1 and no more", "item", "cannot be read"),
        ({"item": pa.array([2.0**25], pa.float32()), "ts": [T]}, "item", "precision is already lost"),
        ({"item": [2.0**60], "ts": [T]}, "item", "precision is already lost"),
        ({"item": [1], "ts": pa.array([float(T)], pa.float32())}, "item", "precision is already lost"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_unusable_file_is_refused_by_name_and_cause(write, content, item, cause):
    path = write(content)
    with pytest.raises(InvalidInput, match=cause) as caught:
        read(path, item)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("9,x,soon", "'soon' in 'ts' is neither a number nor an ISO date"),
        ("9,x,", "time in 'ts' is empty"),
        ("9,x,2023-02-30", "neither a number nor an ISO date"),
        ("9,x,2023-11-14 10:00 IST", "neither a number nor an ISO date"),
        ("9,x,0x10", "neither a number"),
        ("9,x,2923-01-01", "year 2923, over a day ahead"),
        (f"9,x,{T}000", "looks like milliseconds"),
        (f"9,{T}", "does not have 3 cells"),
        (f"9,x,1,{T}", "does not have 3 cells"),
        ("item,note,ts", "neither a number"),
    ],
)
def test_unreadable_row_is_reported_with_its_line(write, row, cause):
    path = write(f'Title\n\nitem,note,ts\n7,"a\nb",{T}\n\n8,b,{T + 1}\n{row}\n7,c,{T + 2}\n')
    with pytest.raises(InvalidInput, match=f"line 8: .*{cause}"):
        read(path)
    log = Dataset([path], time="ts", ids=["item"], skip_bad_rows=True)
    assert sightings(log) == ROWS
    assert log.skipped.bad_rows == 1
    assert "line 8" in log.skipped.first_bad_rows[0]


def test_bad_first_row_is_not_taken_for_a_header(write):
    with pytest.raises(InvalidInput, match="line 1: the time 'soon'"):
        read(write(f"9,x,soon\n{BARE}"), "1", "3")


def test_late_ragged_row_neither_loses_nor_repeats_a_sighting(write, monkeypatch):
    monkeypatch.setattr(source, "_CELLS_PER_BATCH", 20_000)
    lines = [f"{i},{'x' * 40},{T}\n" for i in range(900_000)]
    lines[890_000] = "oops\n"
    log = Dataset([write("item,note,ts\n" + "".join(lines))], time="ts", ids=["item"], skip_bad_rows=True)
    assert [i for chunk in log.chunks() for i in chunk.ids.tolist()] == [i for i in range(900_000) if i != 890_000]
    assert "line 890002" in log.skipped.first_bad_rows[0]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pa.array([2**63, 2**64 - 1, None], pa.uint64()), [-(2**63), -1]),
        (pa.array([-3, None], pa.int8()), [-3]),
        ([196.0, float("nan"), None], [196]),
        ([196.0, 1.5], [196, text_id("1.5")]),
        ([Decimal("196.00"), None], [196]),
        (pa.array(["abc", " 7", "", None]).dictionary_encode(), [text_id("abc"), 7]),
        ([b"abc"], [text_id("abc")]),
        (pa.array([None, None], pa.string()), []),
        ([None], []),
    ],
)
def test_parquet_ids_of_every_type(write, ids, expected):
    log = Dataset([write({"item": ids, "ts": [T] * len(ids)})], time="ts", ids=["item"])
    assert sightings(log) == [(item, T) for item in expected]
    assert log.skipped.empty_ids["item"] == len(ids) - len(expected)


@pytest.mark.parametrize("odd", [None, "4e873691", "0x10", "--5", "-", "196.0", str(2**63), str(2**64), "\u00e9\u00a0"])
def test_every_form_of_log_agrees_with_the_id_rule(write, odd):
    draw = random.Random(0)
    texts = [str(draw.randrange(-(2**63), 2**63)) for _ in range(50)] + ["007", "-0"] + [odd] * bool(odd)
    expected = [(text_id(text), T) for text in texts]
    assert read(write("item,ts\n" + "".join(f"{text},{T}\n" for text in texts))) == expected
    assert read(write([{"item": text, "ts": T} for text in texts])) == expected
    assert read(write({"item": texts, "ts": [T] * len(texts)})) == expected


def test_empty_ids_are_counted_for_each_column(write):
    log = Dataset([write(f"a,b,ts\n1,,{T}\n ,2,{T}\n,,\n,3,{T}\n")], time="ts", ids=["a", "b", "a"])
    assert {chunk.table: chunk.ids.tolist() for chunk in log.chunks()} == {"a": [1], "b": [2, 3]}
    assert log.skipped.empty_ids == {"a": 2, "b": 1}
    assert log.skipped.blank_rows == 1


VISITS = [
    {"user": 1, "at": T, "events": [{"aid": 7, "ts": T}, {"aid": None, "ts": T}, {"aid": 8, "ts": T + 1}]},
    {"user": 2, "at": T, "events": []},
    {"user": 3, "at": T, "events": None},
    {"user": 4, "at": T + 9, "events": [None, {"aid": 7, "ts": T + 2}]},
]


@pytest.mark.parametrize(
    "content",
    [
        VISITS,
        json.dumps(VISITS, indent=2),
        "\n".join(json.dumps(visit, indent=2) for visit in VISITS),
        gzip.compress(("\ufeff" + "\r\n\r\n".join(map(json.dumps, VISITS))).encode()),
        pa.Table.from_pylist(VISITS).to_pydict(),
    ],
    ids=["lines", "array", "indented", "windows", "parquet"],
)
def test_nested_events_pair_with_their_times(write, content):
    log = Dataset([write(content)], time="events.ts", ids=["Events.AID"])
    assert sightings(log) == ROWS
    assert log.skipped.empty_ids.total() == 4
    assert read(write(content), "events.aid", "at") == [(7, T), (8, T), (7, T + 9)]


def test_one_id_stands_for_every_time_in_its_list(write):
    assert read(write({"item": [7, 8], "ts": [[T, T + 2], [T + 1]]})) == [(7, T), (7, T + 2), (8, T + 1)]


def test_parallel_lists_must_be_equally_long(write):
    path = write({"item": [[7, 8], None, [1, 2], [7], [3]], "ts": [[T, T + 1], [T], [T], [T + 2], None]})
    with pytest.raises(InvalidInput, match="row 3: its lists 'item' and 'ts' differ in length"):
        read(path)
    assert read(path, skip_bad_rows=True) == ROWS


def test_lists_of_lists_take_the_time_of_their_basket(write):
    assert read(write({"item": [[[7, 8], [9]]], "ts": [[T, T + 1]]})) == [(7, T), (8, T), (9, T + 1)]


def test_id_whose_list_of_times_is_empty_is_reported(write):
    with pytest.raises(InvalidInput, match=r"row 2: .*no time"):
        read(write({"item": [7, 8], "ts": [[T], []]}))


def test_json_numbers_stay_exact(write):
    ids = [2**53 + 1, 2**64 - 1, 196.0, float("nan"), "x"]
    assert [item for item, _ in read(write([{"item": i, "ts": T} for i in ids]))] == [2**53 + 1, -1, 196, text_id("x")]


@pytest.mark.parametrize("line", ['{"item": 9, "ts"', "[1]", f'{{"item": [1, 2], "ts": {T}}}', '{"item": 9}'])
def test_unreadable_json_is_reported_with_its_line(write, line):
    good = json.dumps({"item": 7, "ts": T})
    path = write(f"{good}\n\n{line}\n{good}\n")
    with pytest.raises(InvalidInput, match="line 3: "):
        read(path)
    assert read(path, skip_bad_rows=True) == [(7, T), (7, T)]


@pytest.mark.parametrize("odd", [{"aid": 9, "ts": T}, "none"])
def test_json_row_of_another_shape_is_the_one_reported(write, odd):
    path = write([{"events": odd}, *[{"events": [{"aid": 7, "ts": T}]}] * 2])
    with pytest.raises(InvalidInput, match="line 1: 'events' is not a list"):
        read(path, "events.aid", "events.ts")


def test_json_column_may_first_appear_late(write):
    assert read(write([{"ts": T}] * 10_001 + [{"ts": T, "item": [7]}])) == [(7, T)]


def test_globs_and_folders_give_each_file_once(write, tmp_path):
    first = write(CSV, "ts=1/it's [a]*.csv")
    write({"TS": [T], "item": [9]}, "ts=1/part.parquet")
    write("not a log", "ts=1/_SUCCESS")
    write("", "ts=1/empty.csv")
    log = Dataset([first, tmp_path / "*" / "*.csv", tmp_path], time="ts", ids=["item"])
    assert sightings(log) == [*ROWS, (9, T)]
    with pytest.raises(InvalidInput, match="no file matches"):
        read(tmp_path / "*.tsv")


def test_chunks_do_not_depend_on_the_form_of_the_file(write, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK", 700)
    monkeypatch.setattr(source, "_CELLS_PER_BATCH", 1)
    items = [i if i % 7 else None for i in range(3500)]
    for content in ({"item": items, "ts": [T] * 3500}, [{"item": [i], "ts": T} for i in items]):
        shares = []
        chunks = list(Dataset([write(content)], time="ts", ids=["item"]).chunks(shares.append))
        assert [len(chunk.ids) for chunk in chunks] == [700, 700, 700, 700, 200]
        assert [i for chunk in chunks for i in chunk.ids.tolist()] == [i for i in items if i]
        assert shares == sorted(shares)
        assert shares[-1] == 1


@pytest.mark.parametrize("form", ["csv", "bare", "json", "parquet"])
def test_files_that_are_alike_take_one_query_and_keep_their_own_chunks(write, tmp_path, monkeypatch, form):
    queries, stream = [], source.stream
    monkeypatch.setattr(source, "stream", lambda *arguments: queries.append(1) or stream(*arguments))
    for day in range(20):
        content = {
            "csv": f"Day {day}\nitem,ts\n{day},{T}\n9,{T}\n",
            "bare": f"{day},{T}\n9,{T}\n",
            "json": [{"item": day, "ts": T}, {"item": 9, "ts": T}],
            "parquet": {"item": [day, 9], "ts": [T, T]},
        }
        write(content[form], f"{day:02}")
    chunks = Dataset([tmp_path], time="2", ids=["1"]).chunks()
    assert [(chunk.path.name, chunk.ids.tolist()) for chunk in chunks] == [(f"{d:02}", [d, 9]) for d in range(20)]
    assert len(queries) == 1


def test_files_that_differ_are_each_read_in_their_own_way(write, tmp_path):
    contents = [content for form in forms(CSV).values() for content in (CSV, form, CSV)]
    contents += [f"ts,note,item\n{T},a,7\n{T + 1},b,8\n{T + 2},c,7\n"]
    contents += [[{key: item, "ts": time} for item, time in ROWS] for key in ("item", "Item")]
    for number, content in enumerate(contents):
        write(content, f"{number:03}")
    assert read(tmp_path) == ROWS * len(contents)


@pytest.mark.parametrize("row", ["9,x,soon", "oops"])
def test_bad_row_among_many_files_is_placed_in_its_own(write, tmp_path, monkeypatch, row):
    monkeypatch.setattr(source, "_CELLS_PER_BATCH", 1)
    for day in range(7):
        rows = [f"{day * 1500 + i},x,{T}\n" for i in range(1500)]
        rows[1400:1400] = [row + "\n"] * (day in (2, 5))
        write("item,note,ts\n" + "".join(rows), f"day{day}")
    log = Dataset([tmp_path], time="ts", ids=["item"], skip_bad_rows=True)
    assert sightings(log) == [(i, T) for i in range(7 * 1500)]
    assert [text.partition(": ")[0] for text in log.skipped.first_bad_rows] == [
        f"{tmp_path}/day{day}, line 1402" for day in (2, 5)
    ]


def test_json_columns_keep_their_numbers_beside_nulls(write):
    records = [{"gone": None, "user": user, "ts": T} for user in (None, None, {"item": 7})]
    assert read(write(records), "2", "3") == [(7, T)]
