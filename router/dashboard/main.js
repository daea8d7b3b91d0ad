// Reads /stats every second and shows it, and keeps the key.

import { clearChat } from "./chat.js";
import { byId, count, element, fill, keyed, percent, request, segments } from "./page.js";
import { forgetTenants, showTenants } from "./tenants.js";
import { breakTrends, forgetTrends, lastTotals, record, showTrends } from "./trends.js";
import { forgetWorkers, showWorkers } from "./workers.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 4000;
const main = document.querySelector("main");
const SOURCES = {
  cached: {
    device: "already on the worker",
    host: "restored from host memory",
    disk: "read from the disk",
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

let session = new AbortController(); // Ends with its key, so that no late answer is shown.
let shownTo = null; // The viewer whose figures and chat are on the page.
let answeredAt = null;

function showSources({ sources: known, prompt_tokens }) {
  const sources = { disk: 0, ...known }; // During an upgrade, the router that answers may lack it.
  const share = (name) => sources[name] / Math.max(prompt_tokens, 1);
  const names = Object.values(SOURCES).flatMap(Object.keys);
  fill(byId("source-bar"), ...segments(names.map((name) => [name, share(name)])));
  for (const [group, meanings] of Object.entries(SOURCES)) {
    const rows = Object.entries(meanings).map(([name, meaning]) =>
      element("tr", "",
        element("td", "", element("i", `dot ${name}`), name, " ", element("span", "note", meaning)),
        element("td", "number note", count(sources[name])),
        element("td", "number", percent(share(name))),
      ),
    );
    fill(byId(group), ...rows);
  }
}

// The figures in a sentence change, so each has its own node, apart from the words and the flags.
function adviceItem(sentence) {
  const parts = sentence.split(/(--[a-z-]+|\d[\d,]*%?)/);
  const nodes = parts.map((part) => (part.startsWith("--") ? element("code", "", part) : part));
  return keyed(parts.filter((_, place) => place % 2 === 0).join(), element("li", "", ...nodes));
}

function whose({ tenant, role }) {
  if (role === "operator") return "These are the figures of all tenants.";
  const own = `These are the figures of the tenant ${tenant} alone.`;
  if (role === "user") return own;
  return `${own} This is a metrics key: it cannot send requests, and the fleet's figures are at /metrics.`;
}

function fleetState({ state, workers, wanted_workers, ledger_stale, ledger_partial }) {
  const staying = workers.filter((worker) => !worker.draining).length;
  const tally = workers.length ? `: ${staying} of ${wanted_workers}` : "";
  if (state === "starting") return [`Starting workers${tally}`, "warn"];
  if (state === "down") return ["No workers", "bad"];
  if (state === "short") return [`Short of workers${tally}`, "warn"];
  return ledger_stale || ledger_partial ? ["Totals may lag", "warn"] : ["Live", "good"];
}

function show(stats) {
  const viewer = stats.viewer ?? { role: "operator" };
  if (shownTo && shownTo !== JSON.stringify(viewer)) forget(); // The key was given to another.
  shownTo = JSON.stringify(viewer);
  // A router that is cut off may be behind the one that answered before.
  if (!stats.ledger_partial || !lastTotals()) {
    record(stats.totals);
    showTenants(stats);
  }
  const totals = lastTotals();
  byId("fleet").hidden = viewer.role !== "operator";
  byId("chat").hidden = viewer.role === "metrics";
  byId("figures").hidden = viewer.role === "metrics" && !totals.requests;
  byId("sign-out").hidden = !sessionStorage.getItem("key");
  fill(byId("model"), stats.model);
  fill(byId("whose"), whose(viewer), byId("figures").hidden ? " This tenant has no traffic." : "");
  fill(byId("advice"), ...stats.advice.map(adviceItem));
  const counts = Object.entries({
    routers: stats.routers.length,
    requests: totals.requests,
    rejected: totals.rejected,
    preemptions: totals.preemptions,
    failovers: totals.failovers,
  });
  fill(byId("counts"), counts.map(([name, value]) => `${name} ${count(value)}`).join(" · "));
  showWorkers(stats.workers);
  showSources(totals);
  setState(...fleetState(stats));
}

function setState(text, className) {
  fill(byId("state"), text);
  byId("state").className = className;
}

function lock(locked) {
  const hadFocus = byId("login").contains(document.activeElement);
  byId("login").hidden = !locked;
  main.hidden = locked;
  if (locked) byId("key").focus();
  else if (hadFocus) main.focus({ preventScroll: true });
}

async function poll(ended) {
  try {
    const signal = AbortSignal.any([ended, AbortSignal.timeout(TIMEOUT_MS)]);
    const response = await request("stats", { signal });
    if (response.status === 401) return askForKey(sessionStorage.getItem("key") !== null);
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    show(await response.json());
    lock(false);
    answeredAt = new Date().toLocaleTimeString();
    main.classList.remove("stale");
  } catch (error) {
    if (ended.aborted) return;
    const since = answeredAt ? `: the figures are stale, from ${answeredAt}` : "";
    setState(`No answer from the server (${error.message})${since}`, "bad");
    main.classList.add("stale");
    breakTrends();
  }
  showTrends();
  setTimeout(poll, POLL_MS, ended);
}

// Leave nothing that the next key's holder could read, or send again.
function forget() {
  shownTo = answeredAt = null;
  byId("message").value = "";
  clearChat();
  forgetTrends();
  forgetTenants();
  forgetWorkers();
  for (const id of ["advice", "workers", "whose"]) fill(byId(id));
}

function askForKey(wasRefused) {
  session.abort();
  sessionStorage.removeItem("key");
  forget();
  fill(byId("login-note"), wasRefused ? "That key was refused." : "The key stays in this tab until you close it.");
  byId("sign-out").hidden = true;
  setState("Locked", "warn");
  lock(true);
}

byId("sign-out").addEventListener("click", () => askForKey(false));

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot carry every character, and a key that has others is wrong in any case.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^ -~]/g, "?"));
  byId("key").value = "";
  session.abort();
  session = new AbortController();
  poll(session.signal);
});

poll(session.signal);
