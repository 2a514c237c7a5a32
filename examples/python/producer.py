"""producer.py KEY: pushes each line of stdin to a list, exactly once."""

import asyncio
import sys
import uuid

from connection import connect, persist
from stowq.v1.common_pb2 import Message
from stowq.v1.list_pb2 import PushRequest
from stowq.v1.list_pb2_grpc import ListServiceStub


async def main(key: str) -> None:
    async with connect() as channel:
        lists = ListServiceStub(channel)
        while line := await asyncio.to_thread(sys.stdin.readline):
            text = line.rstrip("\r\n")
            # Every retry has the same key, so a push whose reply was lost is not stored twice.
            request = PushRequest(
                key=key, messages=[Message(text=text)], idempotency_key=str(uuid.uuid4())
            )
            await persist(lists.Push, request)
            print("sent", text, flush=True)


asyncio.run(main(sys.argv[1]))
