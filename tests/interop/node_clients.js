// node_clients.js CLIENT PROTOCOL HOST PORT: uses a server as a queue, and fails on a wrong reply.

import assert from "node:assert/strict";
import { once } from "node:events";

import { Redis } from "ioredis";
import { createClient } from "redis";

const [name, version, host, port] = process.argv.slice(2);
const protocol = version === "3" ? 3 : 2;

async function ioredis() {
  const client = new Redis({ host, port: Number(port), protocol });
  const other = client.duplicate();

  const popped = other.brpop("jobs", 0);
  await client.lpush("jobs", "a", "b");
  assert.deepEqual(await popped, ["jobs", "a"]);

  await client.zadd("later", 1000, "due", Date.now() + 60_000, "future");
  assert.deepEqual(await client.zrangebyscore("later", "-inf", Date.now(), "LIMIT", 0, 9), ["due"]);
  const moved = await client.multi().zrem("later", "due").lpush("jobs", "due").exec();
  assert.deepEqual(moved?.flat(), [null, 1, null, 2]);

  await client.xgroup("CREATE", "orders", "billing", "$", "MKSTREAM");
  const read = other.xreadgroup("GROUP", "billing", "ann", "BLOCK", 0, "STREAMS", "orders", ">");
  const id = String(await client.xadd("orders", "*", "item", "book"));
  assert.deepEqual(await read, [["orders", [[id, ["item", "book"]]]]]);
  assert.equal(await client.xack("orders", "billing", id), 1);

  await other.psubscribe("news.*");
  const heard = once(other, "pmessage");
  assert.equal(await client.publish("news.tech", "hello"), 1);
  assert.deepEqual(await heard, ["news.*", "news.tech", "hello"]);
  await Promise.all([client.quit(), other.quit()]);
}

async function nodeRedis() {
  const client = await createClient({ url: `redis://${host}:${port}`, RESP: protocol }).connect();
  const other = await client.duplicate().connect();

  const popped = other.brPop("jobs", 0);
  await client.lPush("jobs", ["a", "b"]);
  assert.deepEqual(await popped, { key: "jobs", element: "a" });

  const future = { score: Date.now() + 60_000, value: "future" };
  await client.zAdd("later", [{ score: 1000, value: "due" }, future]);
  assert.deepEqual(await client.zRangeByScore("later", "-inf", Date.now()), ["due"]);
  assert.deepEqual(await client.multi().zRem("later", "due").lPush("jobs", "due").exec(), [1, 2]);
  assert.deepEqual(await client.zRangeWithScores("later", 0, -1), [future]);

  await client.xGroupCreate("orders", "billing", "$", { MKSTREAM: true });
  const read = other.xReadGroup("billing", "ann", { key: "orders", id: ">" }, { BLOCK: 0 });
  const id = String(await client.xAdd("orders", "*", { item: "book" }));
  const expected = [{ name: "orders", messages: [{ id, message: { item: "book" } }] }];
  assert.equal(JSON.stringify(await read), JSON.stringify(expected));
  assert.equal(await client.xAck("orders", "billing", id), 1);

  const bus = new EventTarget();
  await other.pSubscribe("news.*", (message, channel) => {
    bus.dispatchEvent(new Event(`${channel} ${message}`));
  });
  const heard = once(bus, "news.tech hello");
  assert.equal(await client.publish("news.tech", "hello"), 1);
  await heard;
  await Promise.all([client.close(), other.close()]);
}

await (name === "ioredis" ? ioredis() : nodeRedis());
console.log("passed");
