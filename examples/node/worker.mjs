// worker.mjs KEY [GROUP]: does jobs such as {"name": "a", "work_ms": 100}, one at a time.
// It outlasts broker restarts. Ctrl-C or SIGTERM lets the job in hand finish.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

import { api, connect, forever, persist } from "./connection.mjs";

/** @import { Delivery__Output as Delivery } from "./generated/stowq/v1/Delivery.js" */

/**
 * Your work goes here. It can run twice for one message, and throwing asks for a retry.
 * @param {Delivery} delivery
 */
async function handle(delivery) {
  const job = JSON.parse(String(delivery.message?.data));
  console.log("started", job.name, "attempt", delivery.attempt);
  await sleep(job.work_ms);
  console.log("done", job.name);
}

const [key, group] = process.argv.slice(2);
const me = { source: { key, group }, consumer: randomUUID() };
const broker = connect(api.DeliveryService);
const leave = () => persist((options, done) => broker.deleteConsumer(me, options, done), 0);

const stopping = new AbortController();
process.once("SIGINT", () => stopping.abort()).once("SIGTERM", () => stopping.abort());

/** @param {Delivery} delivery */
async function settle(delivery) {
  const receipts = [delivery.receipt];
  try {
    await handle(delivery);
  } catch (error) {
    const request = { receipts, reason: String(error) };
    return persist((options, done) => broker.nack(request, options, done));
  }
  return persist((options, done) => broker.ack({ receipts }, options, done));
}

async function consume() {
  // Gives back a delivery that was lost with the last connection.
  await leave();
  if (stopping.signal.aborted) return;
  // The open stream keeps the lease alive while a job runs, so it outlasts the job in hand.
  const replies = broker.consume({ ...me, maxInFlight: 1 });
  /** @type {Promise<unknown>} */
  let job = Promise.resolve();
  const cancel = () => replies.cancel();
  stopping.signal.onabort = () => job.then(cancel, cancel);
  for await (const reply of replies) {
    for (const delivery of reply.deliveries) {
      if (!stopping.signal.aborted) await (job = settle(delivery));
    }
  }
}

await forever(consume, stopping.signal);
// Gives back what it has not begun. If the broker is away, the lease runs out instead.
await leave().catch(() => {});
broker.close();
