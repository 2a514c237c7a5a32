// What the console's views are built from. Text only ever enters the page as text nodes.

/** @typedef {Node | string | false | undefined} Child */
/** @typedef {Record<string, any>} Reply A message of the API, as in stowq's .proto files. */

export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} method @param {object} request @returns {Promise<Reply>} */
export async function call(method, request) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${method}`, {
    method: "POST",
    headers: {
      "content-type": "application/json",
      ...(token && { authorization: `Bearer ${token}` }),
    },
    body: JSON.stringify(request),
    signal: AbortSignal.timeout(10_000),
  });
  if (!response.ok) throw new ApiError(response.status, (await response.text()).trim());
  return response.json();
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLInputElement} */ (document.getElementById(id));
}

/** @param {string} name A tag with its classes, such as `p.muted`. @param {Child[]} children */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child !== false && child !== undefined));
  return element;
}

/**
 * Gives `parent` these children. It keeps the nodes that are alike, so that a refresh disturbs
 * neither a selection nor a click.
 * @param {Element} parent @param {Node[]} children
 */
export function show(parent, ...children) {
  children.forEach((child, n) => {
    const old = parent.childNodes[n];
    if (!old) parent.append(child);
    else if (!old.cloneNode().isEqualNode(child.cloneNode())) old.replaceWith(child);
    else if (old instanceof Element) show(old, ...child.childNodes);
  });
  while (parent.childNodes[children.length]) parent.lastChild?.remove();
}

/** @param {unknown} error */
export function problem(error) {
  return h("p.problem", error instanceof Error ? error.message : String(error));
}

/** @param {Record<string, string>} place @param {Child[]} children */
export function link(place, ...children) {
  const anchor = h("a", ...children);
  anchor.setAttribute("href", `#${new URLSearchParams(place)}`);
  return anchor;
}

/**
 * @param {string[]} headings One that starts with `#` is a column of numbers.
 * @param {Child[][]} rows @param {string} empty What to say if there are no rows.
 */
export function table(headings, rows, empty) {
  if (rows.length === 0) return h("p.empty", empty);
  /** @param {string} tag @param {Child[]} cells */
  const row = (tag, cells) =>
    h("tr", ...cells.map((cell, n) => h(headings[n][0] === "#" ? `${tag}.number` : tag, cell)));
  const names = headings.map((heading) => heading.replace("#", ""));
  const body = h("tbody", ...rows.map((cells) => row("td", cells)));
  return h("table", h("thead", row("th", names)), body);
}

/** @param {number} value */
export const count = (value) => value.toLocaleString("en");

/** @param {number} value */
const brief = (value) => value.toLocaleString("en", { notation: "compact" });

/** A cell that is faint at zero. @param {number} value */
export const figure = (value, kind = "span") => h(value ? kind : "span.muted", count(value));

/** The columns that a source has in every table. */
export const SOURCE_HEADINGS = ["#Lag", "#Scheduled", "#Ready", "#Leased", "#Waiting", "#Dead"];

/** @param {Reply} source @param {Reply} counts */
export function sourceCells({ group, lag }, { scheduled, ready, leased, waiting, dead }) {
  const open = [scheduled, ready, leased, waiting].map((value) => figure(value));
  return [group ? figure(lag) : "", ...open, figure(dead, "span.problem")];
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  const amount = (bytes / 1024 ** power).toFixed(power && 1);
  return `${amount} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)}h ${Math.floor(whole / 60) % 60}m`;
  return `${Math.floor(whole / 86400)}d ${Math.floor(whole / 3600) % 24}h`;
}

/** @param {string} timestamp */
export function when(timestamp) {
  const seconds = (Date.parse(timestamp) - Date.now()) / 1000;
  return seconds > 1 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`;
}

/** @param {string} type */
export function badge(type) {
  const name = type.replace("KEY_TYPE_", "").replace("_SET", "").toLowerCase();
  return h(`span.badge.${name}`, name);
}

/** @param {string} tag @param {Record<string, string>} attributes @param {Node[]} children */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const CHART_MS = 60_000;

/**
 * The last minute of each series, with its newest value in the legend.
 * @param {string[]} series @param {Record<string, number>[]} points Each has its time in `at`.
 */
export function chart(series, points) {
  const last = points.at(-1);
  const peak = Math.max(4, ...points.flatMap((point) => series.map((name) => point[name])));
  const unit = 10 ** Math.floor(Math.log10(peak));
  const top = unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= peak) ?? 10);
  const xs = points.map((point) => 100 - (((last?.at ?? 0) - point.at) / CHART_MS) * 100);
  const lines = series.flatMap((name) => {
    const line = points.map((point, n) => `${xs[n]},${100 - (point[name] / top) * 100}`).join(" ");
    return [
      svg("polyline", { class: name, points: line }),
      svg("polygon", { class: name, points: last ? `${xs[0]},100 ${line} 100,100` : "" }),
    ];
  });
  const legend = series.map((name) =>
    h(`span.${name}`, `${name} `, h("b", count(Math.round(last?.[name] ?? 0)))),
  );
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" };
  const rules = svg("path", { d: "M0,0H100M0,50H100M0,100H100" });
  return h(
    "div.chart",
    h("div.legend", ...legend),
    h("div.scale", ...[top, top / 2, 0].map((value) => h("span", brief(value)))),
    svg("svg", frame, rules, ...lines.reverse()),
    h("div.times", h("span", "a minute ago"), h("span", "now")),
  );
}
