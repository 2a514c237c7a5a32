// One key: its sources and consumers, its dead letters, and its next messages.

import { SOURCE_HEADINGS, badge, call, count, figure, h, link } from "./parts.js";
import { problem, size, sourceCells, table, when } from "./parts.js";

/** @typedef {import("./parts.js").Reply} Reply */

const PAGE = 20;
const SHOWN_CHARACTERS = 2000;
/** Bodies may be large, so they are fetched less often than counts. */
const PEEK_MS = 5000;

/** @type {{place: string, at: number, replies: (Reply | Error)[]} | undefined} */
let peeked;
/** What the last redrive came to. @type {{place: string, note: Node} | undefined} */
let outcome;

/** @param {Reply} value A body or a field's value. */
function content({ text, data }) {
  /** @type {string} */
  const whole = text ?? data ?? "";
  const more = whole.length - SHOWN_CHARACTERS;
  return h(
    "span",
    data && h("span.badge", "base64"),
    h("code", whole.slice(0, SHOWN_CHARACTERS)),
    more > 0 && h("span.muted", ` and ${count(more)} more characters`),
  );
}

/** @param {Reply} [message] */
function body(message) {
  if (!message) return h("span.problem", "damaged");
  /** @type {Reply[]} */
  const fields = message.fields.slice(0, PAGE);
  const shown = fields.map((field) => h("div", h("code.muted", `${field.name}=`), content(field)));
  return h("div.body", content(message), ...shown);
}

/**
 * How to look at each type of key.
 * @type {Record<string, {method: string, title: string, request?: object, columns: string[],
 *   rows: (reply: Reply) => import("./parts.js").Child[][]}>}
 */
const PEEKS = {
  KEY_TYPE_LIST: {
    method: "ListService/Range",
    title: "Next messages",
    columns: ["Place", "Message"],
    rows: ({ messages }) => [...messages].map((message, n) => [`${n + 1}`, body(message)]),
  },
  KEY_TYPE_DELAYED_SET: {
    method: "DelayService/Range",
    title: "Next messages",
    columns: ["Id", "Due", "Message"],
    rows: ({ items }) =>
      [...items].map(({ id, deliver_at: at, message }) => [id, at ? when(at) : "never", body(message)]),
  },
  KEY_TYPE_STREAM: {
    method: "StreamService/Range",
    title: "Newest entries",
    request: { reverse: true },
    columns: ["Id", "Message"],
    rows: ({ entries }) => [...entries].map((entry) => [entry.id, body(entry.message)]),
  },
};

/** @param {string} label @param {object} request */
function redriveButton(label, request) {
  const button = h("button", label);
  button.dataset.redrive = JSON.stringify(request);
  return button;
}

/** @param {string} request What `redriveButton` was given. */
export async function redrive(request) {
  const parsed = JSON.parse(request);
  if (parsed.all && !confirm("Make every dead letter of this source ready again?")) return;
  const place = location.hash;
  const note = await call("DeliveryService/Redrive", parsed).then(
    ({ redriven }) => h("span.done", `Redrove ${count(redriven)}`),
    problem,
  );
  [outcome, peeked] = [{ place, note }, undefined];
}

/** @param {string} key @param {Reply[]} sources @param {Reply} [chosen] */
function sourcesTable(key, sources, chosen) {
  const rows = sources.map((source) => [
    source.group
      ? link({ key, group: source.group }, h(source === chosen ? "b" : "span", source.group))
      : key,
    ...sourceCells(source, source.counts),
    figure(source.consumer_count),
  ]);
  const headings = [chosen?.group ? "Group" : "Source", ...SOURCE_HEADINGS, "#Consumers"];
  return table(headings, rows, "This stream has no groups.");
}

/** @param {string} key @param {Reply} source @param {Reply | Error} dead */
function sourceSections(key, { group, consumers, counts }, dead) {
  const [source, of] = [{ key, group }, group && ` of ${group}`];
  const holders = [...consumers].map((it) => [it.name, figure(it.leased), when(it.seen_at)]);
  const letters = [...(dead instanceof Error ? [] : dead.letters)].map((letter) => [
    letter.id,
    h("div.body", letter.reason),
    body(letter.message),
    count(letter.attempts),
    when(letter.died_at),
    !letter.damaged && redriveButton("Redrive", { source, ids: [letter.id] }),
  ]);
  const columns = ["Id", "Reason", "Message", "#Attempts", "#Died", "#"];
  return [
    h("h2", `Consumers${of}`),
    table(["Name", "#Leased", "#Last seen"], holders, "Nobody is consuming."),
    h(
      "div.heading",
      h("h2", `Dead letters${of}`),
      outcome?.place === location.hash && outcome.note.cloneNode(true),
      counts.dead > 0 && redriveButton(`Redrive all ${count(counts.dead)}`, { source, all: true }),
    ),
    dead instanceof Error ? problem(dead) : table(columns, letters, "There are none."),
  ];
}

/** @param {string} key @param {string | null} group */
export async function keyView(key, group) {
  const { summary, sources, bytes } = await call("AdminService/DescribeKey", { key });
  const source = [...sources].find((source) => source.group === group) ?? sources[0];
  const peek = PEEKS[summary.type];
  const place = JSON.stringify([key, summary.type, source?.group, source?.counts.dead > 0]);
  if (peeked?.place !== place || Date.now() - peeked.at > PEEK_MS) {
    const page = { max: PAGE, as_text: true };
    const calls = [
      call(peek.method, { key, ...page, ...peek.request }),
      source && call("DeliveryService/ListDead", { source: { key, group: source.group }, ...page }),
    ];
    const replies = await Promise.all(calls.map((reply) => Promise.resolve(reply).catch((e) => e)));
    peeked = { place, at: Date.now(), replies };
  }
  const [messages, dead] = peeked.replies;
  const stored = `length ${count(summary.length)}${bytes ? `, ${size(bytes)}` : ""}`;
  return [
    h("div.heading", h("h1", key), badge(summary.type), h("span.muted", stored)),
    sourcesTable(key, sources, source),
    ...(source ? sourceSections(key, source, dead) : []),
    h("h2", peek.title),
    messages instanceof Error
      ? problem(messages)
      : table(peek.columns, peek.rows(messages), "There are none."),
  ];
}
