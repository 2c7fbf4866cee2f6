"""`advise --rows` and `--memory`, against training runs of the code that they print."""

import itertools
import json
import re
import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import lastseen
from lastseen_core.errors import LastseenError
from lastseen_service.advisor import memory, sample, sizing
from lastseen_service.advisor.replay import Replay
from lastseen_service.datasets import reader
from tests.service.test_advise import T, run


def zipf(random, ids, size, exponent=0.9):
    weights = np.arange(1, ids + 1) ** -exponent
    return random.choice(ids, size, p=weights / weights.sum())


def write(path, times, **columns):
    """The log is in no order, except among equal times. Returns the arguments that read it."""
    order = np.random.default_rng(1).permutation(times.max() + 1)[times].argsort(kind="stable")
    pq.write_table(pa.table({"t": T + times[order]} | {name: ids[order] for name, ids in columns.items()}), path)
    return [path, "--time=t", *(f"--id={name}" for name in columns)]


def trained(table, optimizer, ids, batch_size, before=lambda end: None):
    """The returns of a real run."""
    seen, returns = np.zeros(ids.max() + 1, bool), 0
    for start in range(0, len(ids), batch_size):
        batch = ids[start : start + batch_size]
        before(start + len(batch))
        returns += int((seen[batch] & ~np.isin(batch, table.ids().numpy())).sum())
        seen[batch] = True
        table(torch.from_numpy(batch))
        optimizer.step()
    return returns


def real_run(ids, times, size, settings):
    table = lastseen.DynamicEmbedding(size["rows"], 1, table="item", sparse=True)
    optimizer = torch.optim.SGD(table.parameters())
    with lastseen.manage(table, optimizer, lastseen.Tracker("m", "memory://", **settings)) as tracker:
        clock = (lambda end: tracker.set_time(T + times[end - 1])) if "ttl" in settings else lambda end: None
        return trained(table, optimizer, ids, size["batch_size"], clock)


def test_a_small_log_gives_the_very_returns_of_a_real_run(tmp_path):
    ids, times = zipf(np.random.default_rng(0), 3000, 6000), np.arange(6000) // 70
    log = write(tmp_path / "log", times, item=ids)
    small, ample = json.loads(run(*log, "--rows=9000000000", "--rows=800", "--json").stdout)["sizes"]["item"]
    assert [(t["policy"], t["admit_after"]) for t in small["policies"]] == [
        (policy, after) for after in (None, 2) for policy in ("auto", "lru", "lfu", "ttl")
    ]
    returns = [real_run(ids, times, small, trial["settings"]) for trial in small["policies"]]
    assert [trial["returns"] for trial in small["policies"]] == returns
    assert (small["best"]["returns"], small["sampled"]) == (min(returns), 1)
    assert (ample["best"]["policy"], ample["best"]["returns"]) == ("auto", 0)
    ttl = small["policies"][3]["ttl"]
    fits, longer = json.loads(run(*log, f"--ttl={ttl}", f"--ttl={ttl + 1}", "--json").stdout)["tables"]["item"]["ttls"]
    assert fits["peak_rows"] <= 800 < longer["peak_rows"]


def test_a_sample_of_a_skewed_log_is_within_5_percent_of_a_real_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_MOST_SIGHTINGS", 1 << 17)
    monkeypatch.setattr(sample, "_MOST_MARKS", 1 << 13)
    monkeypatch.setattr(sizing, "POLICIES", [("auto", False), ("lru", True), ("ttl", False)])
    ids, times = zipf(np.random.default_rng(0), 200_000, 800_000), np.arange(800_000) // 30_000
    log = write(tmp_path / "log", times, item=ids)
    (size,) = json.loads(run(*log, "--rows=40000", "--batch-size=8192", "--json").stdout)["sizes"]["item"]
    assert size["sampled"] < 0.15 and not size["rough"]
    for trial in size["policies"]:
        assert trial["returns"] == pytest.approx(real_run(ids, times, size, trial["settings"]), rel=0.05), trial


def test_a_hot_id_does_not_push_the_others_out_of_the_sample(monkeypatch):
    monkeypatch.setattr(sample, "_MOST_SIGHTINGS", 1 << 15)
    ids, kept = np.arange(1 << 20) // 8, sample.Sample()
    ids[::2] = ids[sample._below(ids, 1e-4)][0]
    for start in range(0, len(ids), 1 << 14):
        kept.add(ids[start : start + (1 << 14)], np.zeros(1 << 14, np.int64))
    stream = kept.stream(kept.share)
    assert kept.share >= 1 / 32 and stream.hot == 1 and len(stream.ids) <= 1 << 15
    assert np.abs(stream.places - 8 * stream.ids).max() <= 16
    assert Replay("item", stream, 64).distinct == pytest.approx(kept.share * 2**17, rel=0.05)


def test_a_budget_goes_where_it_saves_returns_and_the_printed_code_bears_that_out(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK", 1000)
    random, marked = np.random.default_rng(0), '[/b]<i>"x'
    logs = {"class": random.integers(0, 1500, 6000), marked: np.arange(6000) // 2}
    log = [*write(tmp_path / "log", np.arange(6000), **logs), "--dim=4", "--optimizer=sgd", "--memory=240kB"]
    split = json.loads(run(*log, "--json", "--html", tmp_path / "report.html").stdout)["split"]
    assert 239_000 < split["bytes"] <= 240_000
    assert split["tables"]["class"]["rows"] == len(set(logs["class"])), "the other's ids never come back"
    report = (tmp_path / "report.html").read_text()
    assert "<i>" not in report and report.count("returns by rows</figcaption><svg") == 2

    said = run(*log).stdout
    assert "TTL" not in said and "Stale at end" in run(*log, "--ttl=1h").stdout
    *modules, call = textwrap.dedent("\n".join(re.findall(r"^ .*lastseen\..*", said, re.M))).splitlines()
    assert call == "lastseen.manage(model, optimizer)  # a module that holds the tables"
    for line, (name, ids) in zip(modules, logs.items(), strict=True):
        exec(line, {"lastseen": lastseen}, made := {})
        (table,) = made.values()
        assert (table.table, table.capacity, table.embedding_dim) == (name, split["tables"][name]["rows"], 4)
        with lastseen.manage(table, optimizer := torch.optim.SGD(table.parameters())):
            assert trained(table, optimizer, ids, 256) == split["tables"][name]["best"]["returns"]


def test_the_terminal_and_the_report_name_the_best_policy(tmp_path):
    log = write(tmp_path / "log", np.arange(600), item=np.arange(600) % 50)
    output = run(*log, "--rows=50", "--html", tmp_path / "report.html").stdout
    for text in output, (tmp_path / "report.html").read_text():
        assert "Best at 50 rows: auto. 0.00% of sightings" in text and "item = lastseen.DynamicEmbedding(50, 64" in text
    assert text.count('<polyline class="lfu"') == 2


def test_a_split_is_the_best_of_all_even_where_a_curve_has_a_cliff():
    curves = {"cliff": [(1, 900), (59, 880), (60, 0)], "slope": [(1, 500), (200, 0)], "tiny": [(1, 300), (4, 0)]}

    def cost(*sizes):
        each = zip(sizes, (np.array(curve).T for curve in curves.values()), strict=True)
        return sum(np.interp(np.log(size), np.log(rows), returns) for size, (rows, returns) in each)

    for total in 3, 40, 70:
        shares = memory.split(curves, total).values()
        ways = [(a, total - a - c, c) for a, c in itertools.product(range(1, total), range(1, 5)) if a + c < total]
        assert sum(shares) == total and cost(*shares) == pytest.approx(min(itertools.starmap(cost, ways)))


def test_a_rows_memory_is_what_a_full_table_holds():
    rows, random, row = 200_000, np.random.default_rng(0), memory.RowBytes.of(16, "adagrad")
    table = lastseen.DynamicEmbedding(rows, 16, sparse=True)
    optimizer = torch.optim.Adagrad(table.parameters())
    with lastseen.manage(table, optimizer) as tracker:
        for _ in range(30):
            table(torch.from_numpy(random.integers(0, 2**62, rows // 16)))
            optimizer.step()
        tracker.flush()
        ((model, rounds),), mapped = tracker._remote.transport._engine._host._partitions, table._mapped.table
    assert table.weight.nbytes + optimizer.state[table.weight]["sum"].nbytes == (rows + 1) * (
        row.weights + row.optimizer
    )
    assert (mapped.records.nbytes + mapped._map[1].nbytes) / rows == pytest.approx(row.map, rel=0.1)
    assert sum(index.nbytes for index in model.tables.indexes) / rows == pytest.approx(row.tracker, rel=0.1)
    listing = rounds[max(rounds)]["evicted"]
    each = sum(listing[column].nbytes for column in ("ids", "last_seen", "causes")) / len(listing["ids"])
    assert 2 * each == pytest.approx(row.rounds, rel=0.1)


def test_the_memory_of_a_ttl_is_the_whole_rows(tmp_path):
    output = run(*write(tmp_path / "log", np.arange(1024), item=np.arange(1024)), "--dim=16", "--ttl=1d").stdout
    assert "231.0 KiB" in output and "A row takes 231 bytes: 64 of weights, 64 of adagrad state" in output


@pytest.mark.parametrize(("option", "cause"), [("--memory=8", "such as 8GB"), ("--optimizer=lion", "one of sgd")])
def test_a_bad_option_is_refused(tmp_path, option, cause):
    with pytest.raises(LastseenError, match=cause):
        run(*write(tmp_path / "log", np.arange(2), item=np.arange(2)), option)
