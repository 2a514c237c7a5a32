"""What the other tests rely on."""


def test_a_killed_broker_returns_on_its_ports_with_its_data(stowq):
    stowq.cli("list", "push", "jobs", "a")
    ports = dict(stowq.ports)
    stowq.restart()
    assert stowq.ports == ports
    assert stowq.cli("list", "pop", "jobs").strip() == "a"


def test_the_real_redis_is_the_version_that_stowq_follows(real_redis):
    assert real_redis.client().info()["redis_version"].startswith("8.8.")
