// subscriber.mjs PATTERN: prints what is published while it is connected.

import { api, connect, forever } from "./connection.mjs";

const [pattern] = process.argv.slice(2);
const channels = connect(api.PubSubService);

await forever(async () => {
  for await (const reply of channels.subscribe({ patterns: [pattern] })) {
    if (reply.subscriptionId) console.log("subscribed");
    for (const copy of reply.messages) console.log(`${copy.channel} ${copy.message.data}`);
  }
});
