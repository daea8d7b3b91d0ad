// Each tenant's use, limits and refusals, a page of them at a time, and the ledger as CSV.

import { accepted, byId, count, element, fill, fillRows, keyed, percent, request } from "./page.js";

const PAGE_ROWS = 10;
const LISTED_KEYS = 3;
const refused = (totals) => Object.values(totals.refusals ?? {}).reduce((sum, each) => sum + each, 0);

let tenants = {};
let keys = {};
let page = 0;

export function showTenants(stats) {
  ({ tenants = {}, keys = {} } = stats);
  const all = stats.viewer?.role === "operator" ? byStatus(stats.totals).join(", ") : "";
  fill(byId("refusals"), all && `All refusals, with those of callers that had no valid key: ${all}`);
  draw();
}

export function forgetTenants() {
  byId("tenant-filter").value = "";
  fill(byId("usage-note"));
  showTenants({});
}

function byStatus(totals) {
  const refusals = Object.entries(totals?.refusals ?? {}).filter(([, number]) => number);
  return refusals.map(([status, number]) => `${status} × ${count(number)}`);
}

function limits(key) {
  const said = [
    key.role !== "user" && key.role,
    key.max_running !== null && `${count(key.max_running)} running`,
    key.requests_per_minute !== null && `${count(key.requests_per_minute)} requests/min`,
    key.tokens_per_minute !== null && `${count(key.tokens_per_minute)} tokens/min`,
    key.priority !== null && `priority ${key.priority}`,
  ];
  const words = said.filter(Boolean).join(", ") || "no limits";
  return element("div", "", element("code", "", key.key), `: ${words}`);
}

function row([name, totals]) {
  const own = Object.hasOwn(keys, name) ? keys[name] : [];
  const more = own.length - LISTED_KEYS;
  return keyed(name, element("tr", "",
    element("td", "", name),
    ...["requests", "prompt_tokens", "output_tokens"].map((key) => element("td", "number", count(totals[key]))),
    element("td", "number", totals.prompt_tokens ? percent(totals.hit_rate, 0) : "–"),
    element("td", "error", ...byStatus(totals).map((words) => element("div", "", words))),
    element("td", "number", String(own[0]?.weight ?? "–")),
    element("td", "note", ...own.slice(0, LISTED_KEYS).map(limits), more > 0 ? `and ${count(more)} more` : ""),
  ));
}

function draw() {
  const order = byId("tenant-order").value;
  const size = (totals) => (order === "refusals" ? refused(totals) : totals[order] ?? 0); // By name, all tie.
  const sought = byId("tenant-filter").value.trim().toLowerCase();
  const found = Object.entries(tenants).filter(([name]) => name.toLowerCase().includes(sought));
  found.sort(([a, first], [b, second]) => size(second) - size(first) || (a < b ? -1 : 1));
  page = Math.max(0, Math.min(page, Math.ceil(found.length / PAGE_ROWS) - 1));
  const start = page * PAGE_ROWS;
  const shown = found.slice(start, start + PAGE_ROWS);
  fillRows(byId("tenants"), shown.map(row));
  fill(byId("tenant-range"), found.length ? `${start + 1}–${start + shown.length} of ${count(found.length)}` : "none");
  byId("tenant-tools").hidden = Object.keys(tenants).length <= 1;
  byId("tenant-pages").hidden = found.length <= PAGE_ROWS;
}

function turnTo(number) {
  page = number;
  draw();
}

byId("tenant-filter").addEventListener("input", () => turnTo(0));
byId("tenant-order").addEventListener("input", () => turnTo(0));
byId("previous").addEventListener("click", () => turnTo(page - 1));
byId("next").addEventListener("click", () => turnTo(page + 1));

// A plain link could not send the key, so the file is fetched and then handed to the browser.
byId("usage").addEventListener("submit", async (event) => {
  event.preventDefault();
  const days = [...new FormData(event.target)].filter(([, day]) => day);
  const query = new URLSearchParams([...days, ["format", "csv"]]);
  fill(byId("usage-note"));
  try {
    const response = await accepted(await request(`usage?${query}`));
    const href = URL.createObjectURL(await response.blob());
    Object.assign(element("a", ""), { href, download: "usage.csv" }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    fill(byId("usage-note"), error.message);
  }
});
