"""The cells of a log that hold several ids, or none."""

import re

import pytest

from lastseen_core.errors import InvalidInput
from lastseen_core.text_ids import text_id
from lastseen_service.datasets.reader import Dataset
from tests.service.logs import ROWS, T, read, sightings


def in_every_form(write, cells, times=None):
    times = times or [str(T)] * len(cells)
    yield write("item\tts\n" + "".join(map('"{}"\t{}\n'.format, (c.replace('"', '""') for c in cells), times)))
    yield write([{"item": cell, "ts": time} for cell, time in zip(cells, times, strict=True)])
    yield write({"item": cells, "ts": times})


@pytest.mark.parametrize(
    ("cells", "split", "texts"),
    [
        (["[1, 2]", "[]", "3", " [4,null]", "[ 5  6\n 7]", "{8,9}", "[[10], [11.0]]"], None, range(1, 12)),
        (['["a,b", "\\u00e9"]', r"""['c', "d'e", 'f\'"', None]"""], None, ["a,b", "\xe9", "c", "d'e", "f'\""]),
        (["[deleted]", "[1]", "[2023-11-14]"], None, ["[deleted]", 1, "[2023-11-14]"]),
        (["N1 N2  N3", "", "N4 ", "[5, 6]"], " ", ["N1", "N2", "N3", "N4", 5, 6]),
        (["a b|c", "7 | NULL|"], "|", ["a b", "c", 7]),
        (["[a, b]", "[c]", "(1, 2)", "d,e"], ",", ["a", "b", "c", 1, 2, "d", "e"]),
        (["1\t2"], r"\t", [1, 2]),
        (["N1 N2", "[1, 2]"], "", ["N1 N2", "[1, 2]"]),
    ],
)
def test_cells_may_hold_several_ids(write, cells, split, texts):
    for path in in_every_form(write, cells):
        assert read(path, split=split) == [(text_id(str(text)), T) for text in texts]


@pytest.mark.parametrize(("cell", "split"), [("N1 N2 N3", " "), ("1|2", "|"), ("1, 2", ","), ("[N1-0, N2-1]", ",")])
def test_cell_that_seems_to_hold_several_ids_is_refused(write, cell, split):
    for path in in_every_form(write, ["7", cell]):
        with pytest.raises(InvalidInput, match=re.escape(f"may be several ids; give --split '{split}'")):
            read(path)
        assert read(path, skip_bad_rows=True) == [(7, T)]


def test_words_stay_one_id_with_a_note(write):
    titles = ["Up", "Toy Story", "9 1/2", "Heat"]
    log = Dataset([next(in_every_form(write, titles))], time="ts", ids=["item"])
    assert sightings(log) == [(text_id(title), T) for title in titles]
    assert "'Toy Story' in 'item' may be several ids; give --split ' '" in log.skipped.doubts[0]


@pytest.mark.parametrize(
    ("cells", "times", "split", "expected"),
    [
        (["7 8", "7"], [f"{T} {T + 1}", f"{T + 2}"], " ", ROWS),
        (["[7, 8]", "[7]"], [f"[{T}, {T + 1}]", f"[{T + 2}]"], None, ROWS),
        (["7 8", ""], ["2023-11-14 22:13:20", ""], " ", [(7, T), (8, T)]),
    ],
)
def test_listed_times_pair_with_listed_ids(write, cells, times, split, expected):
    for path in in_every_form(write, cells, times):
        assert read(path, split=split) == expected


def test_text_within_a_list_is_split_too(write):
    path = write([{"events": [{"item": "7 8", "ts": T}, {"item": "7", "ts": T + 2}]}])
    assert read(path, "events.item", "events.ts", split=" ") == [(7, T), (8, T), (7, T + 2)]


@pytest.mark.parametrize(
    ("cells", "nulls", "texts"),
    [
        (["7", "NaN", "n/a", r"\N", "NULL", "NA", "None", "#N/A", " <NA> ", "undefined"], [], ["7"]),
        (["B00X4", "NA", "none", "null"], [], ["B00X4"]),
        (["US", "NA", "Nan", "NULL", r"\N"], [], ["US", "NA", "Nan"]),
        (["7", "0", "0.0", "?", "NaN"], ["0", "?"], ["7"]),
        (["7", "NULL", "NA", "", "-1"], ["", "-1"], ["7", "NULL", "NA"]),
    ],
)
def test_spellings_of_no_value_are_no_id(write, cells, nulls, texts):
    for path in in_every_form(write, cells):
        log = Dataset([path], time="ts", ids=["item"], nulls=nulls)
        assert sightings(log) == [(text_id(text), T) for text in texts]
        assert log.skipped.empty_ids["item"] == len(cells) - len(texts)


def test_null_applies_to_typed_ids(write):
    assert read(write({"item": [[7, -1], [-1]], "ts": [T, T], "file_index": [5, 5]}), nulls=["-1"]) == [(7, T)]
