"""Real servers for tests: Redis, and lastseen's own commands, each on loopback and ended by its process id."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import redis
import urllib3

from tests import needs

LASTSEEN = [sys.executable, "-m", "lastseen_service"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("LASTSEEN_")}


def free_port():
    """Below the range that outgoing connections use, so it is still free after a restart, and so is port + 10,000."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 10_000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, seconds=90, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def run(*arguments, env=None, timeout=180):
    """One lastseen command, to its end."""
    command, env = [*LASTSEEN, *map(str, arguments)], ENVIRONMENT | {"COLUMNS": "160"} | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout, stdin=subprocess.DEVNULL)


class Process:
    """Started by `with` or `start`, and may be started again after `kill` or `stop`."""

    def __init__(self, command, log, env=None):
        self.command, self.log_path, self.env = list(map(str, command)), Path(log), ENVIRONMENT | (env or {})
        self.popen = None

    @property
    def log(self):
        return self.log_path.read_text()

    def is_ready(self):
        return True

    def start(self, wait=True):
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("a") as log:
            self.popen = subprocess.Popen(self.command, stdout=log, stderr=log, env=self.env, stdin=subprocess.DEVNULL)
        return self.wait_ready() if wait else self

    def wait_ready(self):
        wait_until(lambda: self.popen.poll() is not None or self.is_ready(), what=self.command)
        assert self.popen.poll() is None, self.log
        return self

    def children(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def kill(self):
        """kill -9, of its children too."""
        if self.popen and self.popen.poll() is None:
            for process in [self.popen, *self.children()]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            self.popen.wait()

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(60)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()


class RedisServer(Process):
    def __init__(self, folder, *options, port=None):
        self.folder, self.port = Path(folder), port or free_port()
        self.url, self.client = f"redis://127.0.0.1:{self.port}", redis.Redis.from_url(f"redis://127.0.0.1:{self.port}")
        where = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder, "--save", ""]
        durable = ["--appendonly", "yes", "--appendfsync", "always"]
        super().__init__([needs.program("redis-server"), *where, *durable, *options], self.folder / "redis.log")

    def is_ready(self):
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.RedisError:
            return False


class Service(Process):
    """`lastseen serve`, or `lastseen gateway`. With no store among the options, it uses a folder of its own."""

    def __init__(self, folder, *options, command="serve", port=None, env=None):
        self.port = port or free_port()
        self.url, self.data_dir = f"http://127.0.0.1:{self.port}", Path(folder) / "data"
        store = [] if {"--redis-url", "--data-dir"} & set(options) else ["--data-dir", self.data_dir]
        log = Path(folder) / f"{command}-{self.port}.log"
        super().__init__([*LASTSEEN, command, "--port", self.port, *store, *options], log, env)
        self._http = urllib3.PoolManager(retries=False, timeout=130, maxsize=8)

    def is_ready(self):
        try:
            return self._http.request("GET", f"{self.url}/readyz", timeout=1).status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def request(self, method, path, json=None, **more):
        """A path without a leading slash is below /v1/models/."""
        return self._http.request(
            method, self.url + (path if path[0] == "/" else f"/v1/models/{path}"), json=json, **more
        )

    def ok(self, method, path, json=None, **more):
        reply = self.request(method, path, json, **more)
        assert reply.status < 300, reply.data
        return reply.json() if reply.data else None

    def worker(self):
        """The worker process of `serve`, if there is one just now."""
        return next((child for child in self.children() if "spawn_main" in " ".join(_command_line(child))), None)


class WorkerProcess(Process):
    def __init__(self, folder, *options, env=None):
        self._health = Path(folder) / f"worker-{os.urandom(4).hex()}"
        command = [*LASTSEEN, "worker", "--health-file", self._health, *options]
        super().__init__(command, self._health.with_suffix(".log"), env)

    def start(self, wait=True):
        self._health.unlink(missing_ok=True)
        return super().start(wait)

    def is_ready(self):
        return self._health.exists()


def _command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
