// What the three programs share: clients made from proto/, and retries while the broker is away.

import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

/** @import { ProtoGrpcType as Delivery } from "./generated/delivery.js" */
/** @import { ProtoGrpcType as List } from "./generated/list.js" */
/** @import { ProtoGrpcType as PubSub } from "./generated/pubsub.js" */

// After one of these a write may or may not have happened. Any other code is a refusal.
const OUTAGES = [grpc.status.UNAVAILABLE, grpc.status.DEADLINE_EXCEEDED, grpc.status.UNKNOWN];
const PAUSE_MS = 200;
// The broker remembers an idempotency key for 5 minutes, so retries end before that.
const PATIENCE_MS = 240_000;

const files = ["delivery", "list", "pubsub"].map((name) => `stowq/v1/${name}.proto`);
const includeDirs = [fileURLToPath(new URL("../../proto", import.meta.url))];
/** @type {unknown} */
const loaded = grpc.loadPackageDefinition(loadSync(files, { includeDirs, defaults: true }));
export const api = /** @type {Delivery & List & PubSub} */ (loaded).stowq.v1;

/**
 * @template Client
 * @param {new (...args: ConstructorParameters<typeof grpc.Client>) => Client} Service
 */
export function connect(Service) {
  const address = process.env.STOWQ_SERVER ?? "127.0.0.1:7470";
  return new Service(address, grpc.credentials.createInsecure(), {
    "grpc.keepalive_time_ms": 30_000,
    // By default gRPC waits up to two minutes between tries to reconnect.
    "grpc.max_reconnect_backoff_ms": 2_000,
  });
}

/** @param {unknown} error */
function isOutage(error) {
  return OUTAGES.includes(/** @type {grpc.ServiceError} */ (error).code);
}

/**
 * Makes a call, and repeats it through an outage. It must be safe to repeat.
 * @template Reply
 * @param {(options: grpc.CallOptions, done: grpc.requestCallback<Reply>) => unknown} call
 * @returns {Promise<Reply | undefined>}
 */
export async function persist(call, patienceMs = PATIENCE_MS) {
  const giveUp = Date.now() + patienceMs;
  for (;;) {
    try {
      return await new Promise((resolve, reject) => {
        const options = { deadline: Date.now() + 10_000 };
        call(options, (error, reply) => (error ? reject(error) : resolve(reply)));
      });
    } catch (error) {
      if (!isOutage(error) || Date.now() >= giveUp) throw error;
    }
    await sleep(PAUSE_MS);
  }
}

/**
 * Runs `follow`, which reads a stream of replies, again after each outage, until `stop`.
 * @param {() => Promise<void>} follow
 * @param {AbortSignal} [stop]
 */
export async function forever(follow, stop) {
  while (!stop?.aborted) {
    try {
      await follow();
    } catch (error) {
      if (!isOutage(error) && !stop?.aborted) throw error;
    }
    await sleep(PAUSE_MS);
  }
}
