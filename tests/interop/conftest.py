"""Fixtures. Every server is a test's own, and is killed when the test ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from processes import ROOT, Arg, Program, Redis, Stowq


def pytest_addoption(parser: pytest.Parser) -> None:
    default = ROOT / "tests/interop/.cache/redis-source"
    parser.addoption(
        "--redis-source", default=default, help="a source tree of Redis, for its tests"
    )


@pytest.fixture
def cleanup() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(cleanup: ExitStack) -> Callable[..., Program]:
    """Starts any program; options go to `Popen`."""

    def start(*command: Arg, **options: Any) -> Program:
        program = Program(*command, **options)
        cleanup.callback(program.kill)
        return program

    return start


@pytest.fixture
def start_stowq(
    tmp_path_factory: pytest.TempPathFactory, cleanup: ExitStack
) -> Callable[..., Stowq]:
    """Starts a broker; arguments go to `stowq serve`."""

    def start(*args: Arg) -> Stowq:
        broker = Stowq(tmp_path_factory.mktemp("stowq"), args)
        cleanup.callback(broker.kill)
        broker.restart()
        return broker

    return start


@pytest.fixture
def start_redis(
    tmp_path_factory: pytest.TempPathFactory, cleanup: ExitStack
) -> Callable[..., Redis]:
    """Starts a real Redis; arguments go to `redis-server`."""

    def start(*args: Arg) -> Redis:
        server = Redis(tmp_path_factory.mktemp("redis"), args)
        cleanup.callback(server.kill)
        return server

    return start


@pytest.fixture
def stowq(start_stowq: Callable[..., Stowq]) -> Stowq:
    return start_stowq()


@pytest.fixture
def real_redis(start_redis: Callable[..., Redis]) -> Redis:
    return start_redis()


@pytest.fixture(params=["stowq", "real_redis"])
def redis_server(request: pytest.FixtureRequest) -> Stowq | Redis:
    """Each server that speaks the Redis protocol, in turn."""
    server: Stowq | Redis = request.getfixturevalue(request.param)
    return server
