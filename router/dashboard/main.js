// Reads /stats every second and shows it.

import { SPAN_S, drawChart, roundUp } from "./chart.js";
import "./chat.js";
import { byId, count, element, percent, request, segments } from "./page.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const WINDOW_S = 10; // Requests are booked whole, so a rate is smoothed over this long.
const SOURCES = {
  cached: {
    device: "already on the worker",
    host: "restored from host memory",
    peer: "pulled from another worker",
  },
  computed: {
    new: "not seen before",
    evicted: "had been evicted",
    elsewhere: "only on another worker",
    stateless: "cached, but with no state to resume",
    required: "a last token, or opted out",
  },
};

let readings = []; // Each has the totals, its time and the rates up to it.

function record(totals) {
  const time = performance.now() / 1000;
  const last = readings.at(-1);
  if (last && totals.requests < last.totals.requests) readings = []; // The cluster restarted.
  readings = readings.filter((reading) => time - reading.time <= SPAN_S);
  const base = readings.find((reading) => time - reading.time <= WINDOW_S) ?? readings.at(-1);
  const rate = (key) => (base ? Math.max(0, totals[key] - base.totals[key]) / (time - base.time) : 0);
  const prompt = rate("prompt_tokens");
  const hitRate = prompt ? Math.min(1, rate("cached_tokens") / prompt) : null;
  readings.push({ time, totals, prompt, hitRate, output: base ? rate("output_tokens") : null });
}

function showTrends() {
  const { time, totals, prompt, output } = readings.at(-1);
  const series = (key) => readings.map((reading) => [time - reading.time, reading[key]]);
  byId("hit-rate").textContent = totals.prompt_tokens ? percent(totals.hit_rate) : "–";
  byId("hit-note").textContent = `of all ${count(totals.prompt_tokens)} prompt tokens`;
  byId("rate").textContent = output === null ? "–" : count(output);
  byId("rate-note").textContent = `with ${count(prompt)} prompt tokens a second`;
  drawChart(byId("hit-chart"), series("hitRate"), 1, (share) => percent(share, 0));
  const top = roundUp(Math.max(...readings.map((reading) => reading.output)));
  const compact = new Intl.NumberFormat("en-US", { notation: "compact" });
  drawChart(byId("rate-chart"), series("output"), top, compact.format);
}

function showSources({ sources, prompt_tokens }) {
  const share = (name) => sources[name] / Math.max(prompt_tokens, 1);
  const names = Object.values(SOURCES).flatMap(Object.keys);
  byId("source-bar").replaceChildren(...segments(names.map((name) => [name, share(name)])));
  for (const [group, meanings] of Object.entries(SOURCES)) {
    const rows = Object.entries(meanings).map(([name, meaning]) =>
      element("tr", "",
        element("td", "", element("i", `dot ${name}`), name, " ", element("span", "note", meaning)),
        element("td", "number note", count(sources[name])),
        element("td", "number", percent(share(name))),
      ),
    );
    byId(group).replaceChildren(...rows);
  }
}

function meter(parts, text) {
  return element("td", "meter", element("div", "bar", ...segments(parts)), element("span", "note", text));
}

function workerRow(worker) {
  const tokens = (blocks) => `${count(blocks * worker.block_size)} tokens`;
  const held = worker.kv_cache_usage;
  const cached = worker.cached_blocks / worker.num_blocks;
  const host = worker.host_blocks / worker.num_host_blocks;
  return element("tr", "",
    element("td", "", element("code", "", worker.id), worker.draining ? " draining" : ""),
    element("td", "note", `${worker.device} on ${worker.node}`),
    element("td", "number", count(worker.num_running)),
    element("td", "number", count(worker.num_waiting)),
    meter(
      [["device", held], ["host", Math.max(0, cached - held)]],
      `${percent(held, 0)} in use, ${percent(cached, 0)} cached, of ${tokens(worker.num_blocks)}`,
    ),
    worker.num_host_blocks
      ? meter([["host", host]], `${percent(host, 0)} of ${tokens(worker.num_host_blocks)}`)
      : element("td", "note", "none"),
  );
}

function show(stats) {
  // A router that is cut off may be behind the one that answered before.
  const { totals } = (stats.ledger_partial && readings.at(-1)) || stats;
  byId("model").textContent = stats.model;
  byId("advice").replaceChildren(...stats.advice.map((sentence) => element("li", "", sentence)));
  byId("workers").replaceChildren(...stats.workers.map(workerRow));
  byId("counts").textContent = Object.entries({
    routers: stats.routers.length,
    requests: totals.requests,
    rejected: totals.rejected,
    preemptions: totals.preemptions,
    failovers: totals.failovers,
  }).map(([name, value]) => `${name} ${count(value)}`).join(" · ");
  record(totals);
  showTrends();
  showSources(totals);
}

function setState(text, className) {
  Object.assign(byId("state"), { textContent: text, className });
}

function lock(locked) {
  byId("login").hidden = !locked;
  document.querySelector("main").hidden = locked;
}

async function poll() {
  try {
    const response = await request("stats", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status === 401) return askForKey();
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    const stats = await response.json();
    lock(false);
    show(stats);
    const mayLag = stats.ledger_stale || stats.ledger_partial;
    setState(...(mayLag ? ["Totals may lag", "warn"] : ["Live", "good"]));
  } catch (error) {
    setState(`No answer from the server (${error.message})`, "bad");
  }
  setTimeout(poll, POLL_MS);
}

function askForKey() {
  if (sessionStorage.getItem("key")) byId("login-note").textContent = "That key was refused.";
  sessionStorage.removeItem("key");
  readings = [];
  setState("Locked", "warn");
  lock(true);
  byId("key").focus();
  byId("login").addEventListener("submit", poll, { once: true });
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot carry every character, and a key that has others is wrong in any case.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^ -~]/g, "?"));
  byId("key").value = "";
});

poll();
