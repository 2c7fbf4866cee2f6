"""Runs checks on two gloo ranks. Starting ranks is slow, so one start serves all the checks of a file."""

import datetime
import importlib
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from tests import needs


def run(module, checks, folder, *arguments):
    """Call each `check(rank, folder, *arguments)` on both ranks. Returns each check's tracebacks."""
    names = ",".join(check.__name__ for check in checks)
    command = [sys.executable, "-m", __name__, module, names, str(folder), *arguments]
    ended = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True, timeout=300)

    def failure(report):
        return report.read_text() if report.exists() else f"{report.name} did not finish:\n{ended.stderr}"

    return {check: "".join(failure(folder / f"{check.__name__}.{rank}") for rank in range(2)) for check in checks}


def same_on_both(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    torch.testing.assert_close(*both, rtol=0, atol=0)


def _rank(rank, checks, folder, arguments):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), world_size=2, rank=rank)
    for check in checks:
        failure = ""
        try:
            check(rank, folder, *arguments)
        except BaseException:
            failure = f"rank {rank}: {traceback.format_exc()}"
        (folder / f"{check.__name__}.{rank}").write_text(failure)
        if failure:
            sys.exit(f"{check.__name__} failed first")
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    _, module, names, folder, *arguments = sys.argv
    checks = [getattr(importlib.import_module(module), name) for name in names.split(",")]
    torch.multiprocessing.start_processes(_rank, (checks, Path(folder), arguments), 2, start_method="fork")
