"""Reaching Redis, alone, behind Sentinel or as a cluster, and refusing one that could lose what it acknowledged."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from lastseen_core.errors import InvalidInput, Unavailable

logger = logging.getLogger("lastseen.store")

_SCHEMES = "redis://, rediss://, unix://, redis+sentinel:// or rediss+sentinel://"


class Connection:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment and parts.scheme != "unix":
                raise ValueError  # part of a password would be taken for the host, and shown
            self.address = parts.netloc.rpartition("@")[2] or parts.path
            in_query = [value for key, value in parse_qsl(parts.query) if key.endswith("password")]
            self._passwords = sorted(filter(None, [unquote(parts.password or ""), *in_query]), key=len, reverse=True)
            self._client = _client(url)
            with self.use() as client:  # an unknown option shows only now
                if client.info("cluster").get("cluster_enabled"):
                    self._client = redis.RedisCluster.from_url(url, **_options())
        except (ValueError, IndexError, TypeError):
            raise InvalidInput(
                f"the Redis URL is malformed; it starts with {_SCHEMES}, its options are those of redis-py, and "
                "special characters in a password are percent-encoded"
            ) from None

    @contextlib.contextmanager
    def use(self) -> Iterator[Any]:
        try:
            yield self._client
        except (redis.RedisError, RedisClusterException, OSError) as error:
            cause = str(error).rpartition("caused error: ")[2]  # a pipeline's error quotes its payload first
            for password in self._passwords:
                cause = cause.replace(password, "***")
            raise Unavailable(f"cannot use Redis at {self.address}: {cause:.200}") from None

    def check_durability(self, accept_data_loss: bool) -> None:
        with self.use() as client:
            clustered = isinstance(client, redis.RedisCluster)
            for server in map(client.get_redis_connection, client.get_primaries()) if clustered else [client]:
                self._check(server, accept_data_loss)

    def _check(self, server: Any, accept_data_loss: bool) -> None:
        where, info = f"Redis at {self.address}", server.info()
        if int(str(info["redis_version"]).split(".")[0]) < 7:
            raise InvalidInput(f"{where} is version {info['redis_version']}; lastseen needs Redis 7 or Valkey")
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            raise InvalidInput(f"{where} has maxmemory-policy {policy}, so it may drop the log; set it to noeviction")
        try:
            settings = server.config_get("*append*")
        except redis.ResponseError:
            settings = {}
        syncs = settings.get("appendfsync")
        risk = (
            "appendonly no" if info.get("aof_enabled") == 0
            else f"appendfsync {syncs}" if syncs not in (None, "always")
            else "no-appendfsync-on-rewrite yes" if settings.get("no-appendfsync-on-rewrite") == "yes"
            else None
        )  # fmt: skip
        if risk and not accept_data_loss:
            raise InvalidInput(
                f"{where} has {risk}, so a crash can lose acknowledged batches; "
                "set appendonly yes and appendfsync always, or pass --accept-data-loss"
            )
        if risk:
            logger.warning("%s has %s: a crash can lose acknowledged batches", where, risk)
        elif syncs is None:
            logger.warning("the settings of %s cannot be read; make sure that it has appendfsync always", where)


def _options() -> dict[str, Any]:
    """No retries, since a repeated append would count twice. The timeout is well above any blocking read."""
    timeouts = {"socket_timeout": 30, "socket_connect_timeout": 3, "socket_keepalive": True}
    return timeouts | {"retry": Retry(NoBackoff(), 0), "max_connections": 4096, "protocol": 2}


def _client(url: str) -> Any:
    scheme, _, sentinel = urlsplit(url).scheme.partition("+")
    if sentinel != "sentinel":
        return redis.Redis.from_url(url, **_options())
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.strip("/").partition("/")
    given = redis.connection.parse_url(f"{scheme}://{login}{at}primary/{database}?{parts.query}")
    options = _options() | {key: value for key, value in given.items() if key not in ("host", "connection_class")}
    options["ssl"] = scheme == "rediss"
    own = {key: value for key, value in options.items() if key.startswith(("ssl", "retry", "protocol"))}
    own |= {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")} | {"socket_timeout": 3}
    addresses = [
        (str(host.hostname), host.port or 26379) for host in (urlsplit(f"//{one}") for one in hosts.split(","))
    ]
    return redis.Sentinel(addresses, sentinel_kwargs=own).master_for(service, **options)
