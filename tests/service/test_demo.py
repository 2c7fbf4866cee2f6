"""`lastseen demo`, in a terminal and outside one."""

import os
import re
import select
import signal
import subprocess

import psutil
import pytest
import urllib3

from tests.processes import ENVIRONMENT, LASTSEEN, run, wait_until


def read_until(terminal, words):
    text = b""
    while words not in text:
        assert select.select([terminal], [], [], 150)[0], text
        text += os.read(terminal, 4096)
    return text.decode(errors="replace")


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("words", "number", "status"), [(b"Ctrl-C", signal.SIGINT, 0), (b"Watch it", signal.SIGHUP, 129)]
)
def test_demo_serves_its_dashboard_until_stopped_and_leaves_nothing(tmp_path, words, number, status):
    terminal, theirs = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    demo = subprocess.Popen(
        [*LASTSEEN, "demo", "--days", "1"],
        env=ENVIRONMENT | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
        **streams,
    )
    os.close(theirs)
    try:
        url = re.search(r"http://127.0.0.1:\d+/", read_until(terminal, words))[0]
        assert b"<title>lastseen" in urllib3.request("GET", url).data
        children = psutil.Process(demo.pid).children(recursive=True)
        assert children and list(tmp_path.glob("lastseen-*"))
        os.killpg(demo.pid, number)
        assert demo.wait(60) == status
        wait_until(lambda: all(map(ended, children)), what="the service to end")
        assert not list(tmp_path.glob("lastseen-*"))
    finally:
        demo.terminate()
        demo.wait(60)
        os.close(terminal)


def test_demo_ends_by_itself_outside_a_terminal():
    done = run("demo", "--days", "8")
    assert done.returncode == 0, done.stderr
    assert "The dashboard is at http://127.0.0.1:" in done.stdout
    kept, seen = re.search(r"holds ([\d,]+) rows. Without eviction it would hold ([\d,]+)", done.stdout).groups()
    assert 0 < int(kept.replace(",", "")) < int(seen.replace(",", ""))
