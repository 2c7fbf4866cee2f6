"""Real processes, killed."""

import contextlib

import pytest

from tests.processes import RedisServer, Service

IDS = [0, -1, -2, -3, -(2**63), 2**63 - 1, 2**53, 2**53 + 1]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_counts_and_rounds_outlive_kill_9_of_every_process(store, tmp_path):
    def send(ids, time, sequence):
        batch = {"keys": ["t"], "values": ids, "lengths": [len(ids)], "timestamps": time}
        service.ok("POST", "m/batches", batch | {"producer": "p", "sequence": sequence})

    with contextlib.ExitStack() as stack:
        redis = [stack.enter_context(RedisServer(tmp_path / "redis"))] if store == "redis" else []
        options = ["--redis-url", redis[0].url] if redis else []
        service = stack.enter_context(Service(tmp_path, "--snapshot-after", "16KiB", *options))
        service.ok("PUT", "m", {"ttl": 50})
        send([1], 10, 0)
        for sequence in range(1, 41):
            send(IDS, 100, sequence)
        committed = service.ok("POST", "m/evictions", {"now": 110})
        for process in service, *redis:
            process.kill()
        for process in *redis, service:
            process.start()
        send(IDS, 100, 40)
        assert committed["tables"]["t"]["ids"] == [1]
        assert service.ok("GET", "m/evictions") == {"rounds": [committed]}
        assert service.ok("POST", "m/lookup", {"table": "t", "ids": [1, *IDS]})["count"] == [0] + [40] * 8
        assert service.stop() == 0
