// The console: asks the broker once a second, and shows the overview and the keys.

import { keyView, redrive } from "./key.js";
import { ApiError, CHART_MS, SOURCE_HEADINGS, badge, byId, call, chart, count } from "./parts.js";
import { duration, h, link, problem, show, size, sourceCells, table } from "./parts.js";

/** @typedef {import("./parts.js").Reply} Reply */

const REFRESH_MS = 1000;
const KEYS_SHOWN = 200;
const RATES = ["produced", "delivered", "acked", "published"];
const DEPTHS = ["ready", "leased", "waiting", "dead"];

/** @type {Record<string, number>[]} */
let points = [];
/** @type {{at: number, traffic: Reply} | undefined} */
let previous;

/** @param {Reply} status */
function record({ traffic, counts }) {
  const [at, before] = [Date.now(), previous];
  if (before && at - before.at < REFRESH_MS / 2) return;
  previous = { at, traffic };
  if (!before) return;
  const seconds = (at - before.at) / 1000;
  // A restart sets the counters back.
  const rates = RATES.map((name) => [name, Math.max(0, traffic[name] - before.traffic[name]) / seconds]);
  points.push({ at, ...counts, ...Object.fromEntries(rates) });
  points = points.filter((point) => at - point.at <= CHART_MS + 2 * REFRESH_MS);
}

/** @param {Reply} status */
function showOverview(status) {
  const { counts, log, clients, traffic } = status;
  /** @param {string} name @param {string} value @param {string} note */
  const tile = (name, value, note, kind = "b") =>
    h("div.card.tile", h("h2", name), h(kind, value), h("span.muted", note));
  /** @param {string} time */
  const millis = (time) => `${(parseFloat(time) * 1000).toFixed(2)} ms`;
  show(
    byId("tiles"),
    tile("Ready", count(counts.ready), `${count(counts.scheduled)} scheduled`),
    tile("Leased", count(counts.leased), `${count(counts.waiting)} waiting to retry`),
    tile("Dead", count(counts.dead), `${count(traffic.nacked)} nacks`, counts.dead ? "b.problem" : "b"),
    tile("Mean sync", millis(log.mean_sync), `99% within ${millis(log.p99_sync)}`),
    tile("Disk", size(status.log_bytes + status.index_bytes), `${size(status.free_bytes)} free`),
    tile("Connections", count(clients.connections), `${count(clients.subscribers)} subscribers`),
  );
  record(status);
  show(byId("rates"), chart(RATES, points));
  show(byId("depth"), chart(DEPTHS, points));
  byId("about").textContent = `${status.version} · up ${duration(parseFloat(status.uptime))}`;
}

/** @param {Reply} [status] Missing if the token may not read every key. */
function sourcesView(status) {
  if (!status) return [h("p.empty", "Pick a key. The overview needs a token with read:*.")];
  const rows = [...status.sources].map((source) => [
    link({ key: source.key, group: source.group }, source.key),
    source.group,
    ...sourceCells(source, source),
    source.ready > 0 && duration(parseFloat(source.oldest)),
  ]);
  const headings = ["Key", "Group", ...SOURCE_HEADINGS, "#Oldest"];
  const empty = "Nothing to consume yet. Try: stowq list push jobs hello";
  return [h("h2", "Fullest sources"), table(headings, rows, empty)];
}

/** @param {string | null} chosen */
async function keysView(chosen) {
  const filter = byId("filter").value;
  const pattern = /[*?[]/.test(filter) ? filter : `*${filter}*`;
  const page = await call("AdminService/ListKeys", { pattern, max: KEYS_SHOWN });
  const links = [...page.keys].map(({ key, type, length }) => {
    const item = link({ key }, h("span.name", key), h("span.muted", count(length)), badge(type));
    if (key === chosen) item.ariaCurrent = "page";
    return item;
  });
  if (page.next_page_token) return [...links, h("p.empty", "There may be more; try a filter.")];
  return links.length ? links : [h("p.empty", filter ? "No key matches." : "No keys yet.")];
}

/** @param {string} text @param {boolean} isWell */
function showHealth(text, isWell) {
  Object.assign(byId("health"), { textContent: text, className: isWell ? "done" : "problem" });
}

/** @param {boolean} isNeeded */
function showLogin(isNeeded) {
  [byId("login").hidden, byId("main").hidden] = [!isNeeded, isNeeded];
}

/** Only the newest refresh may change the page. */
let newest = 0;

async function refresh() {
  const turn = ++newest;
  const place = new URLSearchParams(location.hash.slice(1));
  const key = place.get("key");
  try {
    const status = await call("AdminService/Status", {}).catch((error) => {
      if (error.status === 403) return undefined;
      throw error;
    });
    const views = [keysView(key), key ? keyView(key, place.get("group")) : sourcesView(status)];
    const [keys, detail] = await Promise.all(
      views.map((view) => Promise.resolve(view).catch((error) => [problem(error)])),
    );
    if (turn !== newest) return;
    showLogin(false);
    showHealth(status?.disk_full ? "Disk full: refusing producers" : "Serving", !status?.disk_full);
    byId("overview").hidden = !status;
    if (status) showOverview(status);
    show(byId("keys"), ...keys);
    show(byId("detail"), ...detail);
  } catch (error) {
    if (turn !== newest) return;
    if (!(error instanceof ApiError)) return showHealth("The broker does not answer", false);
    if (error.status !== 401) return showHealth(error.message, false);
    if (sessionStorage.getItem("token")) show(byId("login-note"), problem(error));
    sessionStorage.removeItem("token");
    showHealth("Signed out", false);
    showLogin(true);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.replace(/[^!-~]/g, ""));
  byId("token").value = "";
  refresh();
});
byId("detail").addEventListener("click", async ({ target }) => {
  const request = target instanceof HTMLElement && target.dataset.redrive;
  if (request) await redrive(request).then(refresh);
});
byId("filter").addEventListener("input", refresh);
addEventListener("hashchange", refresh);

async function poll() {
  if (!document.hidden && byId("login").hidden) await refresh();
  setTimeout(poll, REFRESH_MS);
}
poll();
