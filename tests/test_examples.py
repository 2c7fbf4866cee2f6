import os
import re
import runpy
import subprocess
import sys

import pytest

from tests import needs

EXAMPLES = needs.ROOT / "examples"


def assert_the_table_stopped_growing(output):
    held = list(map(int, re.findall(r"holding (\d+)", output)))
    assert held == sorted(held) and held[0] < 500 and held[-2:] == [1000, 1000]
    assert output.endswith("lookups that found no row: 0\n")


@pytest.mark.parametrize("name", ["plain_loop", "managed_collision"])
def test_an_example_keeps_its_table_bounded(name, capsys):
    if name == "managed_collision":
        needs.module("torchrec")
    runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
    assert_the_table_stopped_growing(capsys.readouterr().out)


def test_the_ddp_example_keeps_its_table_bounded(service):
    assert_the_table_stopped_growing(output_on_two_ranks(EXAMPLES / "ddp.py", service))


def output_on_two_ranks(script, service):
    service.request("DELETE", "ddp")  # the examples of both releases use this name, and a reset keeps the settings
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ended = subprocess.run(
        [*torchrun, "--nproc-per-node=2", script],
        env=os.environ | {"LASTSEEN_URL": service.url},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout
