"""Starting and stopping the servers."""

import socket
import tomllib

import pytest
from typer.testing import CliRunner

from lastseen_service.cli import app
from tests import needs
from tests.processes import Service, free_port, run, wait_until


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("serve --port {port} --data-dir {new}", "Address already in use"),
        ("serve --port 0 --data-dir {held}", "another server holds"),
        ("serve --port 0 --data-dir {file}", "cannot use"),
        ("serve --port 0 --redis-url redis://:secret@127.0.0.1:{closed}", "Redis at 127.0.0.1"),
        ("worker --redis-url redis://:secret@127.0.0.1:{closed}", "Redis at 127.0.0.1"),
        ("serve --port 0 --data-dir {new} --device tpu", "device is 'tpu'"),
        ("serve --port 0 --data-dir {new} --tls-cert {file}", "--tls-cert"),
        ("gateway --port 0 --data-dir {new} --host 192.0.2.1", "there is no token"),  # no machine has this address
    ],
)
def test_a_server_that_cannot_start_says_why_in_one_line(service, tmp_path, options, words):
    (file := tmp_path / "file").write_text("text")
    places = {"port": service.port, "held": service.data_dir, "new": tmp_path, "file": file, "closed": free_port()}
    result = run(*(option.format(**places) for option in options.split()))
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stderr.startswith("lastseen: ") and words in result.stderr and "secret" not in result.stderr


@pytest.mark.parametrize("size", ["lots", "0", "-5", "5 bananas", "1e999"])
def test_a_bad_size_is_refused_with_an_example(size):
    result = CliRunner().invoke(app, ["worker", "--shard", "none", "--max-memory", size], env={"COLUMNS": "160"})
    assert result.exit_code == 2 and "is not a size above 0, such as 512MiB" in result.output


def test_sigterm_lets_a_request_under_way_finish(tmp_path):
    head = "PUT /v1/models/ctr HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 2\r\n"
    with Service(tmp_path, command="gateway") as gateway, socket.create_connection(("127.0.0.1", gateway.port)) as slow:
        slow.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert slow.recv(100).startswith(b"HTTP/1.1 100")
        gateway.popen.terminate()
        wait_until(lambda: not gateway.is_ready())
        slow.sendall(b"{}")
        assert slow.recv(100).startswith(b"HTTP/1.1 200") and gateway.popen.wait(60) == 0


def test_help_shows_no_secret():
    env = {"LASTSEEN_TOKEN": "secret", "LASTSEEN_REDIS_URL": "redis://:secret@127.0.0.1:1"}
    for command in app.registered_commands:
        result = CliRunner().invoke(app, [command.name or command.callback.__name__, "--help"], env=env)
        assert result.exit_code == 0 and "secret" not in result.output


def test_the_version_is_the_projects():
    version = tomllib.loads((needs.ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).output == f"lastseen {version}\n"
