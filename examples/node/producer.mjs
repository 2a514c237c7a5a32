// producer.mjs KEY: pushes each line of stdin to a list, exactly once.

import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";

import { api, connect, persist } from "./connection.mjs";

const [key] = process.argv.slice(2);
const lists = connect(api.ListService);

for await (const text of createInterface({ input: process.stdin, crlfDelay: Infinity })) {
  // Every retry has the same key, so a push whose reply was lost is not stored twice.
  const request = { key, messages: [{ text }], idempotencyKey: randomUUID() };
  await persist((options, done) => lists.push(request, options, done));
  console.log("sent", text);
}
lists.close();
