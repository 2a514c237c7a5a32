"""subscriber.py PATTERN: prints what is published while it is connected."""

import asyncio
import contextlib
import sys

from connection import connect, forever
from stowq.v1.pubsub_pb2 import SubscribeRequest
from stowq.v1.pubsub_pb2_grpc import PubSubServiceStub


async def main(pattern: str) -> None:
    async def subscribe() -> None:
        async for reply in channels.Subscribe(SubscribeRequest(patterns=[pattern])):
            if reply.subscription_id:
                print("subscribed", flush=True)
            for copy in reply.messages:
                print(copy.channel, copy.message.data.decode(errors="replace"), flush=True)

    async with connect() as channel:
        channels = PubSubServiceStub(channel)
        await forever(subscribe)


with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main(sys.argv[1]))
