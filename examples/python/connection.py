"""What the three programs share: a channel to the broker, and retries while it is away."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

Reply = TypeVar("Reply")

# After one of these a write may or may not have happened. Any other code is a refusal.
OUTAGES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNKNOWN)
PAUSE_S = 0.2
# The broker remembers an idempotency key for 5 minutes, so retries end before that.
PATIENCE_S = 240


def connect() -> grpc.aio.Channel:
    options = [
        ("grpc.keepalive_time_ms", 30_000),
        # By default gRPC waits up to two minutes between tries to reconnect.
        ("grpc.max_reconnect_backoff_ms", 2_000),
    ]
    return grpc.aio.insecure_channel(os.environ.get("STOWQ_SERVER", "127.0.0.1:7470"), options)


async def persist(call: Callable[..., Awaitable[Reply]], request: object) -> Reply:
    """Repeats a call through an outage. It must be safe to repeat."""
    give_up = time.monotonic() + PATIENCE_S
    while True:
        try:
            return await call(request, timeout=10)
        except grpc.aio.AioRpcError as error:
            if error.code() not in OUTAGES or time.monotonic() > give_up:
                raise
        await asyncio.sleep(PAUSE_S)


async def forever(follow: Callable[[], Awaitable[None]]) -> None:
    """Runs `follow`, which reads a stream of replies, again after each outage."""
    while True:
        try:
            await follow()
        except grpc.aio.AioRpcError as error:
            if error.code() not in OUTAGES:
                raise
        await asyncio.sleep(PAUSE_S)
