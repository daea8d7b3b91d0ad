// The hit rate and the throughput, now and over the last minutes.

import { SPAN_S, drawChart, roundUp } from "./chart.js";
import { byId, count, fill, percent } from "./page.js";

const WINDOW_S = 10; // Requests are booked whole, so a rate is smoothed over this long.
const GAP_S = 5; // Nothing is known of a longer time between two readings.
const compact = new Intl.NumberFormat("en-US", { notation: "compact" });
const now = () => Date.now() / 1000; // `performance.now` may stand still while a laptop sleeps.

let readings = []; // Each has the totals, its time and the rates up to it. A null rate is unknown.
let unbroken = []; // The latest of them, since the last gap. Only these may make a rate.

export function forgetTrends() {
  readings = [];
  unbroken = [];
}

export function breakTrends() {
  unbroken = [];
}

export function record(totals) {
  const time = now();
  const last = readings.at(-1);
  const hasRestarted = last && totals.requests < last.totals.requests;
  if (hasRestarted || time - last?.time > GAP_S) breakTrends();
  unbroken = unbroken.filter((reading) => reading.time < time && time - reading.time <= WINDOW_S);
  const base = unbroken[0];
  const rate = (key) => (base ? Math.max(0, totals[key] - base.totals[key]) / (time - base.time) : null);
  const prompt = rate("prompt_tokens");
  const hitRate = prompt ? Math.min(1, rate("cached_tokens") / prompt) : null;
  const reading = { time, totals, prompt, hitRate, output: rate("output_tokens") };
  readings = [...readings.filter((earlier) => time - earlier.time <= SPAN_S), reading];
  unbroken.push(reading);
}

export const lastTotals = () => readings.at(-1)?.totals;

export function showTrends() {
  if (!readings.length) return;
  const time = now();
  const { totals, prompt, output } = readings.at(-1);
  const isKnown = output !== null && unbroken.length > 0 && time - readings.at(-1).time <= GAP_S;
  fill(byId("hit-rate"), totals.prompt_tokens ? percent(totals.hit_rate) : "–");
  fill(byId("hit-note"), `of all ${count(totals.prompt_tokens)} prompt tokens`);
  fill(byId("rate"), isKnown ? count(output) : "–");
  fill(byId("rate-note"), isKnown ? `with ${count(prompt)} prompt tokens a second` : "");
  const { draft_tokens, accepted_tokens } = totals;
  const accepted = `Drafts: ${percent(accepted_tokens / draft_tokens)} of ${count(draft_tokens)} guessed tokens were accepted.`;
  fill(byId("draft-note"), draft_tokens ? accepted : "");
  const shown = readings.filter((reading) => time - reading.time <= SPAN_S);
  const series = (key) => shown.map((reading) => [time - reading.time, reading[key]]);
  drawChart(byId("hit-chart"), series("hitRate"), 1, (share) => percent(share, 0));
  const top = roundUp(Math.max(0, ...shown.map((reading) => reading.output)));
  drawChart(byId("rate-chart"), series("output"), top, compact.format);
}
