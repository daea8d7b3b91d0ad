// The table of workers. One that goes keeps its row for a while, which says how it went.

import { byId, count, element, fillRows, keyed, percent, segments } from "./page.js";

const GONE_MS = 120_000;

const seen = new Map(); // By id: each worker's last figures, and their time.

export function forgetWorkers() {
  seen.clear();
}

function meter(parts, text) {
  return element("td", "meter", element("div", "bar", ...segments(parts)), element("span", "note", text));
}

function figures(worker) {
  const tokens = (blocks) => `${count(blocks * worker.block_size)} tokens`;
  const held = worker.kv_cache_usage;
  const cached = worker.cached_blocks / worker.num_blocks;
  const host = worker.host_blocks / worker.num_host_blocks;
  const disk = worker.disk_bytes / worker.max_disk_bytes;
  return [
    element("td", "number", count(worker.num_running)),
    element("td", "number", count(worker.num_waiting)),
    meter(
      [["device", held], ["host", Math.max(0, cached - held)]],
      `${percent(held, 0)} in use, ${percent(cached, 0)} cached, of ${tokens(worker.num_blocks)}`,
    ),
    worker.num_host_blocks
      ? meter([["host", host]], `${percent(host, 0)} of ${tokens(worker.num_host_blocks)}`)
      : element("td", "note", "none"),
    worker.max_disk_bytes
      ? meter([["disk", disk]], `${percent(disk, 0)} of ${+(worker.max_disk_bytes / 2 ** 30).toFixed(2)} GiB`)
      : element("td", "note", "none"),
  ];
}

function row(worker, goneMs) {
  const [present, gone] = worker.draining ? [" draining", " left"] : ["", " lost"];
  const state = goneMs ? `${gone} ${count(goneMs / 1000)} s ago` : present;
  return keyed(worker.id, element("tr", "",
    element("td", goneMs && !worker.draining ? "error" : "", element("code", "", worker.id), state),
    element("td", "note", `${worker.device} on ${worker.node}`),
    ...(goneMs ? Array.from({ length: 5 }, () => element("td", "")) : figures(worker)),
  ));
}

export function showWorkers(workers) {
  const now = performance.now();
  for (const worker of workers) seen.set(worker.id, { worker, time: now });
  for (const [id, { time }] of seen) if (now - time > GONE_MS) seen.delete(id);
  fillRows(byId("workers"), [...seen.values()].map(({ worker, time }) => row(worker, now - time)));
}
