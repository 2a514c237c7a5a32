"""ioredis and node-redis. Each also runs on a real Redis, which shows that the test is fair."""

import pytest

from processes import ROOT, run


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("client", ["ioredis", "node-redis"])
def test_queues_groups_and_patterns(redis_server, client, protocol):
    script = ROOT / "tests/interop/node_clients.js"
    assert run("node", script, client, protocol, redis_server.host, redis_server.port) == "passed\n"
