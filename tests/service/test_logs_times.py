"""The times in a log, in every spelling and type."""

import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from lastseen_core.errors import InvalidInput
from tests.service.logs import T, read


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [
        (f"{T}.999999999999", {}, T),
        (f"{T},5", {}, T),
        ("1.7e9", {}, T),
        ("-1.5", {}, -2),
        (f"{T}123456789", {"unit": "ns"}, T * 10**9 + 123456789),
        ("12", {"unit": "step"}, 12),
        ("2023-11-14T22:13:20", {}, T),
        ("2023-11-14 22:13:20.9+00:00", {}, T),
        ("2023-11-15T03:43:20+0530", {}, T),
        ("2023-11-14 17:13:20 -05:00", {}, T),
        ("2023/11/14 22:13:20 UTC", {}, T),
        ("2023-11-14T22:13Z", {}, T - 20),
        ("2023-11-14", {}, T - 80_000),
        ("1969-12-31T23:59:59.5Z", {}, -1),
        ("2023-11-14T22:13:20,25Z", {"unit": "ms"}, T * 1000 + 250),
        ("2023-11-14T23:13:20.123456789+01:00", {"unit": "ns"}, T * 10**9 + 123456789),
        ("2023-11-14T22:13:20", {"unit": "ns"}, T * 10**9),
        ("23111422", {"time_format": "%y%m%d%H"}, T - 800),
        ("23111422", {"time_format": "epoch"}, 23111422),
        ("14/11/2023 23:13 +01", {"time_format": "%d/%m/%Y %H:%M %z", "unit": "us"}, (T - 20) * 10**6),
    ],
)
def test_times_are_read_exactly_and_rounded_down(write, cell, options, expected):
    assert read(write(f"item;ts\n1;{cell}\n"), **options) == [(1, expected)]


@pytest.mark.parametrize(
    ("cell", "options", "cause"),
    [
        ("01/02/2024 10:30", {}, "ambiguous date.*'%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'"),
        ("14/11/2023 10:00 CET", {}, "correct it, or give its --time-format$"),
        ("01-02-03", {}, "ambiguous date"),
        (f"{T}000", {}, "looks like milliseconds.*--unit ms"),
        (f"{T}", {"unit": "ms"}, "year 1970.*looks like seconds.*--unit s"),
        (f"{T}000", {"unit": "ns"}, "--unit ms"),
        ("14102100", {}, "--time-format '%y%m%d%H'"),
        ("20231114", {}, "--time-format '%Y%m%d'"),
        ("20231114221320", {"unit": "ms"}, "--time-format '%Y%m%d%H%M%S'"),
        ("2023-11-14", {"unit": "step"}, "not a number of steps"),
        ("2023-11-14", {"time_format": "%d.%m.%Y"}, "does not match --time-format"),
        ("1", {"time_format": "%Q"}, "strptime codes"),
        ("1", {"unit": "h"}, "s, ms, us, ns or step"),
    ],
)
def test_doubtful_times_are_refused_with_the_remedy(write, cell, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(write(f"item,ts\n1,{cell}\n"), **options)


def test_times_counted_from_the_start_are_not_taken_for_another_unit(write):
    assert read(write(f"item,ts\n1,5\n1,{T}\n"), unit="ms") == [(1, 5), (1, T)]


@pytest.mark.parametrize(
    ("times", "unit", "expected"),
    [
        (pa.array([T * 10**9 + 5], pa.timestamp("ns")), "ns", T * 10**9 + 5),
        (pa.array([T * 10**9 + 5], pa.timestamp("ns", "UTC")), "ns", T * 10**9 + 5),
        (pa.array([T * 1000 + 999], pa.timestamp("ms", "Asia/Tokyo")), "s", T),
        (pa.array([datetime.fromtimestamp(T, UTC)]), "ns", T * 10**9),
        ([date(2023, 11, 14)], "ms", (T - 80_000) * 1000),
        ([T + 0.9], "s", T),
        ([Decimal(f"{T}.9")], "s", T),
        (pa.array([T], pa.uint64()), "s", T),
        (pa.array([T], pa.int32()), "s", T),
        (["2023-11-14T22:13:20Z"], "s", T),
    ],
)
def test_parquet_times_of_every_type(write, times, unit, expected):
    assert read(write({"item": [1], "ts": times}), unit=unit) == [(1, expected)]


@pytest.mark.parametrize(
    ("cell", "suggested", "expected"),
    [
        ("11/14/2023 10:13:20 PM", "%m/%d/%Y %I:%M:%S %p", T),
        ("11/14/2023 10:13:20\u202fPM", "%m/%d/%Y %I:%M:%S %p", T),
        ("11/14/2023 10:13:20 p.m.", "%m/%d/%Y %I:%M:%S %p", T),
        ("11/14/23 12:00 am", "%m/%d/%y %I:%M %p", T - 80_000),
        ("14.11.2023 12:00PM", "%d.%m.%Y %I:%M%p", T - 36_800),
        ("2023-11-14 10:13:20.25 PM", "%Y-%m-%d %I:%M:%S.%n %p", T),
        ("Nov 14, 2023, 10 PM", "%b %d, %Y, %I %p", T - 800),
        ("Tuesday, November 14, 2023 11:13:20 PM +01:00", "%A, %B %d, %Y %I:%M:%S %p %z", T),
        ("14/Nov/2023:17:13:20 -0500", "%d/%b/%Y:%H:%M:%S %z", T),
        ("Tue, 14 Nov 2023 22:13:20 GMT", "%a, %d %b %Y %H:%M:%S GMT", T),
        ("14-11-2023", "%d-%m-%Y", T - 80_000),
        ("45244.9259259259", "spreadsheet", T),
        ("45244,9259259259", "spreadsheet", T),
        ("45244", "spreadsheet", T - 80_000),
    ],
)
def test_suggested_time_format_reads_the_right_time(write, cell, suggested, expected):
    path = write(f"item;ts\n1;{cell}\n")
    with pytest.raises(InvalidInput, match=f"give --time-format '{re.escape(suggested)}'(,|$)"):
        read(path)
    assert read(path, time_format=suggested) == [(1, expected)]


@pytest.mark.parametrize("time_format", ["%m/%d/%Y %H:%M:%S PM", "%m/%d/%Y %I:%M:%S pm", "%m/%d/%Y %H:%M:%SPM"])
def test_format_that_would_drop_pm_is_refused(write, time_format):
    with pytest.raises(InvalidInput, match="%I and %p"):
        read(write("item,ts\n1,11/14/2023 10:13:20 PM\n"), time_format=time_format)


def test_spreadsheet_dates_are_told_from_seconds(write):
    path = write({"item": [1, 2, 3], "ts": [45244.5, 0.0, 45245.0]})
    with pytest.raises(InvalidInput, match=r"such as 45244\.5, look like spreadsheet dates"):
        read(path)
    assert read(path, time_format="spreadsheet", unit="ms")[0] == (1, (T - 36_800) * 1000)
    assert read(path, time_format="epoch") == read(path, unit="step") == [(1, 45244), (2, 0), (3, 45245)]
    assert read(write("item,ts\n1,5\n1,45244\n1,90000\n")) == [(1, 5), (1, 45244), (1, 90000)]
