"""`lastseen advise` against plain pandas on one Parquet log: python -m benchmarks.advise [--rows N]

Each runs as a process of its own, timed from start to exit, and the answers must be equal. pandas runs twice: for stale
ids and returns alone, which is the sort-and-groupby that people write, and for the peak rows too, as `advise` gives.

With --sizes it times `advise --rows` for 10% of the ids, and `--memory` for 40%, against plain `advise` instead.
With --check too, it compares the returns with those of training on the whole log.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lastseen_core.stats.recommend import default_ttls
from lastseen_service.advisor.memory import RowBytes

DAYS = 90
TTLS = default_ttls("s", DAYS * 86_400 - 1)


def write_log(path: str, rows: int) -> None:
    """Random 64-bit ids, one for each ten rows, drawn Zipf 1.05; times in seconds, in no order."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    ids = random.integers(-(2**63), 2**63, max(rows // 10, 1))
    shares = np.cumsum(np.arange(1, len(ids) + 1) ** -1.05)
    with pq.ParquetWriter(path, pa.schema({"item": pa.int64(), "time": pa.int64()})) as writer:
        for start in range(0, rows, 1 << 20):
            count = min(1 << 20, rows - start)
            items = ids[np.searchsorted(shares, random.random(count) * shares[-1])]
            writer.write(pa.table({"item": items, "time": 1_700_000_000 + random.integers(0, DAYS * 86_400, count)}))


def with_pandas(path: str, *, peaks: bool) -> None:
    import numpy as np
    import pandas as pd

    log = pd.read_parquet(path).sort_values("time")
    times = log.groupby("item", sort=False)["time"]
    gaps, ages = times.diff(), log["time"].max() - times.max()
    outcomes = [{"ttl": ttl, "stale": int((ages > ttl).sum()), "returns": int((gaps > ttl).sum())} for ttl in TTLS]
    if peaks:
        stamps, before, after = log["time"].to_numpy(), gaps.to_numpy(), -times.diff(-1).to_numpy()
        for outcome, ttl in zip(outcomes, TTLS, strict=True):
            births, deaths = stamps[~(before <= ttl)], stamps[~(after <= ttl)]
            outcome["peak_rows"] = int((np.arange(1, len(births) + 1) - np.searchsorted(deaths, births - ttl)).max())
    print(json.dumps({"tables": {"item": {"events": len(log), "distinct": len(ages), "ttls": outcomes}}}))


def train(path: str, sizes: str) -> None:
    """Each policy of some sizes from `advise --json`, on every sighting."""
    import numpy as np
    import pyarrow.parquet as pq

    from lastseen_service.advisor.training import misses

    log = pq.read_table(path).sort_by("time")
    ids, times = log["item"].to_numpy().copy(), log["time"].to_numpy()
    codes = log["item"].combine_chunks().dictionary_encode().indices.to_numpy()  # they follow first appearance
    for size in json.loads(sizes):
        rows, batch = size["rows"], size["batch_size"]
        ends = np.append(np.arange(batch, len(ids), batch), len(ids))
        known = codes <= np.append(-1, np.maximum.accumulate(codes)[ends[:-1] - 1]).repeat(batch)[: len(ids)]
        for trial in size["policies"]:
            real = int((misses("item", ids, ends, times[ends - 1], rows, trial["settings"]) & known).sum())
            error = trial["returns"] / real - 1
            print(
                f"{rows:,} rows, {trial['settings']}: {trial['returns']:,} against {real:,}, {error:+.1%}", flush=True
            )


def time_sizes(command: list[str], rows: int, plain: float) -> list[dict[str, Any]]:
    """Returns the size that each option tried."""
    answers = []
    for option in f"--rows={rows}", f"--memory={4 * rows * RowBytes.of(64).total}":
        output, seconds, _ = run(*command, option)
        print(f"{option:<34}{seconds:7.1f} s   {seconds / plain:.1f}x as long", flush=True)
        answers.append(json.loads(output))
    return [answers[0]["sizes"]["item"][0], answers[1]["split"]["tables"]["item"]]


def run(code: str, *arguments: str) -> tuple[str, float, str]:
    """Output, seconds, and those in words with the CPU time and the peak resident memory."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {code}")
    seconds, memory = time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
    return output, seconds, f"{seconds:7.1f} s{usage.ru_utime + usage.ru_stime:7.1f} s CPU{memory:8,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--sizes", action="store_true")
    parser.add_argument("--check", action="store_true")
    given = parser.parse_args()
    rows = given.rows
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "log.parquet")
        run(f"from benchmarks.advise import write_log; write_log({path!r}, {rows})")
        options = ["--time", "time", "--id", "item", "--json", *(f"--ttl={ttl}" for ttl in TTLS)]
        command = ["from lastseen_service.cli import main; main()", "advise", path, *options]
        output, ours, cost = run(*command)
        answer = json.loads(output)["tables"]["item"]
        print(f"{rows:,} rows, {answer['distinct']:,} ids, {len(TTLS)} TTLs, {os.cpu_count()} cores")
        print(f"{'lastseen advise':<34}{cost}")
        if given.sizes:
            sizes = json.dumps(time_sizes(command, answer["distinct"] // 10, ours))
            if given.check:
                print(run(f"from benchmarks.advise import train; train({path!r}, {sizes!r})")[0])
            return
        for name, peaks in (("pandas, stale and returns only", False), ("pandas, with peak rows", True)):
            output, seconds, cost = run(f"from benchmarks.advise import *; with_pandas({path!r}, peaks={peaks})")
            theirs = json.loads(output)["tables"]["item"]
            same = [{key: outcome[key] for key in theirs["ttls"][0]} for outcome in answer["ttls"]]
            if theirs != {"events": answer["events"], "distinct": answer["distinct"], "ttls": same}:
                sys.exit(f"the answers differ:\n{answer}\n{theirs}")
            print(f"{name:<34}{cost}   advise is {seconds / ours:.1f}x as fast")


if __name__ == "__main__":
    main()
