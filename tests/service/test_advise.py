import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from lastseen_core.errors import LastseenError
from lastseen_service.advisor import advice, peak
from lastseen_service.cli.advise import advise
from lastseen_service.datasets import reader
from lastseen_service.datasets.reader import Dataset
from tests import needs

T = 1_700_000_000
DAY = 86_400


def run(*arguments):
    app = typer.Typer()
    app.command()(advise)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def weekly(tmp_path):
    """Ten ids seen every five days for 100 days, in a column whose name looks like markup."""
    path = tmp_path / "<i>log.csv"
    rows = "".join(f"{item},{T + day * DAY},\n" for day in range(0, 101, 5) for item in range(10))
    path.write_text(f"[/b]<img src=x>,ts,unused\n{rows},{T},\n")
    return [path, "--time", "ts", "--id", "[/b]<img src=x>"]


def test_cells_of_words_are_split_only_when_asked(tmp_path):
    (tmp_path / "log").write_text(f"genre,ts\nAction|Comedy,{T}\nComedy|none given,{T + DAY}\n")
    command = [tmp_path / "log", "--time", "ts", "--id", "genre", "--json"]
    assert "give --split '|'" in run(*command).stderr
    assert json.loads(run(*command, "--split", "|", "--null", "none given").stdout)["tables"]["genre"]["events"] == 3


def by_hand(ids, times, ttl):
    seen = defaultdict(list)
    for item, time in zip(ids, times, strict=True):
        seen[item].append(time)
    return (
        sum(max(times) - max(own) > ttl for own in seen.values()),
        sum(b - a > ttl for own in seen.values() for a, b in pairwise(sorted(own))),
        max(sum(any(now - ttl <= time <= now for time in own) for own in seen.values()) for now in set(times)),
    )


@pytest.mark.parametrize("seed", range(24))
def test_advice_equals_counting_by_hand(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    if seed % 3:  # Small enough that these logs take the paths of huge ones.
        monkeypatch.setattr(reader, "CHUNK", 64)
        monkeypatch.setattr(advice, "_PART_ROWS", 40)
        monkeypatch.setattr(advice, "_SLICE_ROWS", 48)
        for name, value in {"_RUN": 50, "_FENCE": 3, "_STRETCH": 9, "_EVENTS_PER_CELL": draw.choice([1, 8])}.items():
            monkeypatch.setattr(peak, name, value)
    span, start = [1, 40, 10_000, 2**61][seed % 4], draw.choice([-(2**63), 0, 2**62])
    pool = [0, -1, -(2**63), 2**63 - 1, *(draw.getrandbits(63) for _ in range(draw.choice([0, 60])))]
    ids = draw.choices(pool, [1 / rank for rank in range(1, len(pool) + 1)], k=draw.choice([1, 300, 300, 300]))
    times = [start + draw.randrange(span) for _ in ids]
    ttls = sorted({0, 1, span // 50, span // 9, span // 2, span, 2**63 - 1})
    pq.write_table(pa.table({"id": ids, "t": times}), tmp_path / "log")

    table = advice.advise(Dataset([tmp_path / "log"], time="t", ids=["id"], unit="step"), ttls=ttls).tables["id"]

    assert (table.events, table.distinct) == (len(ids), len(set(ids)))
    assert [(o.stale, o.returns, o.peak_rows) for o in table.ttls] == [by_hand(ids, times, ttl) for ttl in ttls]


@pytest.mark.parametrize(
    ("name", "options", "column", "figures"),
    [
        ("movietweetings-100k-ratings.dat", "--time 4 --ttl 30d", "1", (100_000, 16_554, 10_513, 6_079)),
        ("movietweetings-100k-ratings.dat", "--time 4 --ttl 30d", "2", (100_000, 10_506, 6_167, 5_636)),
        ("otto-train.jsonl", "--time events.ts --unit ms --ttl 7d", "events.aid", (862, 510, 370, 27)),
        ("obd-random-men.csv", "--time timestamp --ttl 1h", "item_id", (10_000, 34, 9, 1_599)),
        ("obd-random-men.csv", "--time timestamp --ttl 1h", "user_feature_2", (10_000, 9, 2, 115)),
    ],
)
def test_public_logs_give_their_known_figures(name, options, column, figures):
    table = json.loads(run(needs.public_log(name), *options.split(), "--id", column, "--json").stdout)["tables"][column]
    assert (table["events"], table["distinct"], table["ttls"][0]["stale"], table["ttls"][0]["returns"]) == figures


def test_json_holds_the_curve_and_the_recommendation(weekly):
    result = run(*weekly, "--ttl", "5d", "--ttl", "1d", "--ttl", "24h", "--dim", "16", "--json")
    assert json.loads(result.stdout)["tables"][weekly[-1]] == {
        "events": 210,
        "distinct": 10,
        "empty_ids": 1,
        "span": 100 * DAY,
        "verdict": "recommended",
        "recommended_ttl": 5 * DAY,
        "ttls": [
            {"ttl": DAY, "stale": 0, "returns": 200, "peak_rows": 10, "peak_bytes": 640},
            {"ttl": 5 * DAY, "stale": 0, "returns": 0, "peak_rows": 10, "peak_bytes": 640},
        ],
    }
    assert "Skipped 1 empty id" in result.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "Recommended TTL: 7d"),
        (["--budget", "96%"], "Recommended TTL: 10m"),
        (["--ttl", "1d", "--ttl", "60d"], "too short to tell"),
        (["--ttl", "1d"], "None of these TTLs"),
        (["--id", "unused"], "unused: no sightings"),
    ],
)
def test_table_says_what_to_do_and_keeps_names_as_text(weekly, options, words):
    output = run(*weekly, *options).stdout
    assert words in output
    assert f"{weekly[-1]}: 210 sightings of 10 ids over 100d" in output


def test_stray_early_time_does_not_make_a_short_log_look_long(tmp_path):
    (tmp_path / "log").write_text("id,t\n5,0\n" + "".join(f"{i % 30},{T + i * 3600}\n" for i in range(48)))
    table = advice.advise(Dataset([tmp_path / "log"], time="t", ids=["id"]), ttls=[3600, 7 * DAY], budget=0.05).tables[
        "id"
    ]
    assert table.verdict == "too-short"


def test_stale_is_measured_from_the_last_time_of_any_column(tmp_path):
    (tmp_path / "log").write_text("a,b,t\n1,1,10\n,1,100\n")
    tables = advice.advise(Dataset([tmp_path / "log"], time="t", ids=["a", "b"]), ttls=[50]).tables
    assert [table.ttls[0].stale for table in tables.values()] == [1, 0]


def test_times_without_an_offset_are_utc_in_any_time_zone(tmp_path):
    (tmp_path / "log").write_text("id,t\n1,2023-11-14 22:13:20\n")
    code = "import typer; from lastseen_service.cli.advise import advise; typer.run(advise)"
    command = [sys.executable, "-c", code, tmp_path / "log", "--time", "t", "--id", "id", "--json"]
    assert json.loads(subprocess.check_output(command, env=os.environ | {"TZ": "Asia/Tokyo"}))["now"] == T


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--ttl", "soon"], "--ttl is 'soon'"),
        (["--budget", "5"], "such as 0.01 for 1%"),
        (["--budget", "low"], "--budget is 'low'"),
        (["--html", "no/such/folder.html"], "folder that exists"),
        ([f"--ttl={ttl}" for ttl in range(101)], "the limit is 100"),
    ],
)
def test_bad_option_is_refused(weekly, options, cause):
    with pytest.raises(LastseenError, match=cause):
        run(*weekly, *options)


@pytest.mark.parametrize("content", ["", "id,t\n", "id,t\n,5\n"])
def test_log_without_sightings_is_refused(tmp_path, content):
    (tmp_path / "log").write_text(content)
    with pytest.raises(LastseenError, match="no sightings in"):
        run(tmp_path / "log", "--time", "t", "--id", "id")


def test_report_never_replaces_the_log(weekly):
    before = weekly[0].read_bytes()
    with pytest.raises(LastseenError, match="the log itself"):
        run(*weekly, "--html", weekly[0])
    assert weekly[0].read_bytes() == before


def test_report_shows_the_curves_in_a_browser_and_keeps_names_as_text(weekly, tmp_path):
    run(*weekly, "--id", "unused", "--html", tmp_path / "report.html")
    browser = [needs.program("chromium"), "--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}"]
    options = ["--disable-background-networking", "--dump-dom", (tmp_path / "report.html").as_uri()]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(subprocess.run([*browser, *options], capture_output=True, text=True, check=True, timeout=60).stdout)

    assert weekly[-1] in texts
    assert any(text.startswith("Recommended TTL: 7d") for text in texts)
    assert tags.count(("tr", {"class": "recommended"})) == 1
    assert sum(tag == "circle" for tag, _ in tags) == 2 * 12
    assert not [tag for tag, attributes in tags if tag in ("script", "i") or {"src", "href"} & set(attributes)]


@pytest.mark.parametrize("strays", [0, 40])
def test_a_shuffled_log_of_many_chunks_ends_at_its_last_time_and_loses_no_stray(tmp_path, monkeypatch, strays):
    monkeypatch.setattr(reader, "CHUNK", 8192)
    monkeypatch.setattr(advice, "_SLICE_ROWS", 1024)
    times = T + np.random.default_rng(0).integers(0, 90 * DAY, 500_000)
    last, times[:strays] = times[strays:].max(), T + 900 * DAY
    pq.write_table(pa.table({"id": np.arange(len(times)), "t": times}), tmp_path / "log")
    found = json.loads(run(tmp_path / "log", "--time=t", "--id=id", "--ttl=1d", "--json").stdout)
    assert (found["now"], found["tables"]["id"]["distinct"]) == (last, len(times))
    assert found["tables"]["id"]["ttls"][0]["stale"] == (times < last - DAY).sum()
