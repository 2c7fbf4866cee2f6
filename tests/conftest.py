"""Servers that the whole run shares. A test that stops or damages one starts its own from tests/processes.py."""

import secrets

import pytest
from hypothesis import HealthCheck, settings

from tests.processes import RedisServer, Service

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_ambient_service(monkeypatch):
    for name in "URL", "TOKEN", "TOKENS_FILE", "REDIS_URL":
        monkeypatch.delenv(f"LASTSEEN_{name}", raising=False)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """`lastseen serve` on the embedded store."""
    with Service(tmp_path_factory.mktemp("service"), "--max-models", "4096") as server:
        yield server


@pytest.fixture(scope="session")
def redis_service(tmp_path_factory, redis_server):
    with Service(tmp_path_factory.mktemp("service"), "--redis-url", redis_server.url, "--max-models", "4096") as server:
        yield server


@pytest.fixture(params=["service", "redis_service"], ids=["sqlite", "redis"])
def either_service(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["memory", "service", "redis_service"], ids=["memory", "sqlite", "redis"])
def url(request):
    return "memory://" if request.param == "memory" else request.getfixturevalue(request.param).url


@pytest.fixture
def model(request):
    """A fresh model name. The shared services forget it afterwards, so that idle models do not pile up."""
    name = f"m{secrets.token_hex(6)}"
    yield name
    for fixture in "service", "redis_service":
        if fixture in request.fixturenames:
            request.getfixturevalue(fixture).request("DELETE", name)
