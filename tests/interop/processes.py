"""The programs that the tests start. One that is missing fails the test; nothing is skipped."""

import json
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import redis

ROOT = Path(__file__).resolve().parents[2]
STOWQ = Path(os.environ.get("STOWQ_BIN") or ROOT / "target/release/stowq").resolve()

T = TypeVar("T")
Arg = str | int | Path


def environment(**extra: str) -> dict[str, str]:
    """Ours without its STOWQ_* variables, and with the stowq under test first on PATH."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("STOWQ_")}
    return kept | {"PATH": f"{STOWQ.parent}:{kept['PATH']}"} | extra


def run(*command: Arg, stdin: str = "", check: bool = True, **options: Any) -> str:
    """Runs a program to its end and gives its stdout. With `check=False` it may fail."""
    options.setdefault("env", environment())
    done = subprocess.run(
        [str(word) for word in command], input=stdin, capture_output=True, text=True, **options
    )
    assert done.returncode == 0 or not check, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return str(done.stdout)


def eventually(probe: Callable[[], T], timeout_s: float = 30) -> T:
    """The first result of `probe` that is true."""
    deadline = time.monotonic() + timeout_s
    while not (result := probe()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout_s} s"
        time.sleep(0.02)
    return result


def private_host() -> str:
    """A loopback address of a server's own, so that nobody takes its ports while it is down."""
    return "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))


class Program:
    """A program that runs beside the test, which reads its stdout a line at a time."""

    def __init__(self, *command: Arg, **options: Any) -> None:
        options.setdefault("env", environment())
        words, pipe = [str(word) for word in command], subprocess.PIPE
        self.process = subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, **options)
        assert self.process.stdin and self.process.stdout
        self._stdin, self._stdout = self.process.stdin, self.process.stdout

    def write(self, text: str) -> None:
        self._stdin.write(text)
        self._stdin.flush()

    def line(self) -> str:
        line: str = self._stdout.readline()
        assert line, f"{self.process.args!r} ended with {self.process.wait()}"
        return line.removesuffix("\n")

    def expect(self, line: str) -> None:
        """Reads up to this line."""
        while self.line() != line:
            pass

    def rest(self) -> list[str]:
        return list(self._stdout.read().splitlines())

    def finish(self) -> int:
        """Ends its input, and gives its exit code."""
        self._stdin.close()
        return self.process.wait()

    def stop(self, number: signal.Signals = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        return self.process.wait()

    def kill(self) -> None:
        with self.process:
            self.process.kill()


class Stowq:
    """A `stowq serve` process with every listener on. It keeps its ports across restarts."""

    def __init__(self, scratch: Path, args: Sequence[Arg] = ()) -> None:
        self.data_dir = scratch / "data"
        self.log = scratch / "stderr"
        self.args = [str(arg) for arg in args]
        self.host = private_host()
        self.ports = {"grpc": 0, "redis": 0, "http": 0}
        self.process: subprocess.Popen[str] | None = None

    def address(self, listener: str = "grpc") -> str:
        """HOST:PORT of the listener `grpc`, `redis` or `http`."""
        return f"{self.host}:{self.ports[listener]}"

    @property
    def port(self) -> int:
        """Of the Redis listener."""
        return self.ports["redis"]

    def restart(self) -> None:
        """Kills the broker if it is running, starts it, and waits until it is ready."""
        self.kill()
        env = environment(
            STOWQ_LISTEN=self.address("grpc"),
            STOWQ_REDIS_LISTEN=self.address("redis"),
            STOWQ_HTTP_LISTEN=self.address("http"),
        )
        command = [str(STOWQ), "serve", "--data-dir", str(self.data_dir), *self.args]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=env, stdout=subprocess.PIPE, stderr=log, text=True
            )
        assert self.process.stdout
        ready = self.process.stdout.readline()
        assert ready.startswith("stowq ready "), f"stowq did not start:\n{self.log.read_text()}"
        for listener in ready.split()[2:]:
            name, address = listener.split("=")
            self.ports[name] = int(address.rpartition(":")[2])

    def kill(self) -> None:
        """SIGKILL."""
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def stop(self) -> None:
        """SIGTERM, which must end it cleanly."""
        assert self.process
        self.process.terminate()
        assert self.process.wait() == 0, self.log.read_text()
        self.kill()

    def cli(self, *args: Arg, stdin: str = "", check: bool = True) -> str:
        """The stdout of a `stowq` command aimed at this broker."""
        env = environment(STOWQ_SERVER=self.address())
        return run(STOWQ, *args, stdin=stdin, check=check, env=env)

    def counts(self, key: str) -> Any:
        """How many messages of the key's first source are in each state."""
        return json.loads(self.cli("key", "describe", key, "--json"))["sources"][0]["counts"]

    def client(self, **options: Any) -> redis.Redis:
        """redis-py on the Redis listener."""
        return redis.Redis(self.host, self.port, **options)


class Redis:
    """A real redis-server that saves nothing."""

    def __init__(self, scratch: Path, args: Sequence[Arg] = ()) -> None:
        self.host = private_host()
        with socket.create_server((self.host, 0)) as free:
            self.port: int = free.getsockname()[1]
        self.url = f"redis://{self.host}:{self.port}"
        self.log = scratch / "redis.log"
        options: list[Arg] = ["--bind", self.host, "--port", self.port, "--save", ""]
        options += ["--dir", scratch, "--logfile", self.log, *args]
        self.process = subprocess.Popen(["redis-server", *map(str, options)])
        eventually(self._listens)

    def _listens(self) -> bool:
        assert self.process.poll() is None, f"redis-server did not start:\n{self.log.read_text()}"
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0

    def kill(self) -> None:
        """SIGKILL."""
        self.process.kill()
        self.process.wait()

    def client(self, **options: Any) -> redis.Redis:
        """redis-py on this server."""
        return redis.Redis(self.host, self.port, **options)
