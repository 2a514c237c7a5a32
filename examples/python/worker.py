"""worker.py KEY [GROUP]: does jobs such as {"name": "a", "work_ms": 100}, one at a time.

It outlasts broker restarts. Ctrl-C or SIGTERM lets the job in hand finish.
"""

import asyncio
import contextlib
import json
import signal
import sys
import uuid

import grpc
from connection import connect, forever, persist
from stowq.v1.common_pb2 import Source
from stowq.v1.delivery_pb2 import (
    AckRequest,
    ConsumeRequest,
    DeleteConsumerRequest,
    Delivery,
    NackRequest,
)
from stowq.v1.delivery_pb2_grpc import DeliveryServiceStub


async def handle(delivery: Delivery) -> None:
    """Your work goes here. It can run twice for one message, and raising asks for a retry."""
    job = json.loads(delivery.message.data)
    print("started", job["name"], "attempt", delivery.attempt, flush=True)
    await asyncio.sleep(job["work_ms"] / 1000)
    print("done", job["name"], flush=True)


async def main(key: str, group: str = "") -> None:
    source, consumer = Source(key=key, group=group), str(uuid.uuid4())
    leave = DeleteConsumerRequest(source=source, consumer=consumer)
    busy, stopping = asyncio.Lock(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    async def settle(delivery: Delivery) -> None:
        receipts = [delivery.receipt]
        try:
            await handle(delivery)
        except Exception as error:
            await persist(broker.Nack, NackRequest(receipts=receipts, reason=repr(error)))
        else:
            await persist(broker.Ack, AckRequest(receipts=receipts))

    async def consume() -> None:
        # Gives back a delivery that was lost with the last connection.
        await broker.DeleteConsumer(leave, timeout=10)
        # The open stream keeps the lease alive while a job runs.
        request = ConsumeRequest(source=source, consumer=consumer, max_in_flight=1)
        async for reply in broker.Consume(request):
            for delivery in reply.deliveries:
                async with busy:
                    await settle(delivery)

    async with connect() as channel:
        broker = DeliveryServiceStub(channel)
        async with asyncio.TaskGroup() as tasks:
            consuming = tasks.create_task(forever(consume))
            await stopping.wait()
            async with busy:
                consuming.cancel()
        # Gives back what it has not begun. If the broker is away, the lease runs out instead.
        with contextlib.suppress(grpc.aio.AioRpcError):
            await broker.DeleteConsumer(leave, timeout=2)


asyncio.run(main(*sys.argv[1:]))
