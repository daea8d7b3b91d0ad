// The chat box. Under each answer it says how much of the prompt was cached, and where.

import { byId, count, element, percent, request, segments } from "./page.js";

const MAX_TOKENS = 256;
const TEMPERATURE = 0.2; // A small model rambles at the usual 1.

let messages = [];
let running = null; // Aborts the answer in flight.

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

function receipt(usage, worker, waitMs) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const share = cached / usage.prompt_tokens;
  return element("div", "receipt note",
    element("div", "bar", ...segments([["device", share]])),
    `${count(cached)} of ${count(usage.prompt_tokens)} prompt tokens cached (${percent(share, 0)})`,
    element("br", ""),
    "worker ", element("code", "", worker), ` · first token in ${count(waitMs)} ms`,
  );
}

async function answer(asked, turn, signal) {
  const text = turn.appendChild(element("p", ""));
  const body = JSON.stringify({
    messages: asked,
    max_tokens: MAX_TOKENS,
    temperature: TEMPERATURE,
    stream: true,
    stream_options: { include_usage: true },
  });
  const start = performance.now();
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `HTTP ${response.status}`);
  }
  let content = "";
  let waitMs, usage;
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    waitMs ??= performance.now() - start;
    usage = event.usage ?? usage;
    const delta = event.choices[0]?.delta ?? {};
    if (delta.reasoning_content) text.append(element("em", "note", delta.reasoning_content));
    if (delta.content) text.append(delta.content);
    content += delta.content ?? "";
    scrollDown();
  }
  if (!usage) throw new Error("The answer was cut off.");
  turn.append(receipt(usage, response.headers.get("x-warmfleet-worker"), waitMs));
  return { role: "assistant", content };
}

function scrollDown() {
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = byId("message").value;
  const asked = [...messages, { role: "user", content }];
  const turn = element("li", "assistant");
  byId("turns").append(element("li", "user", element("p", "", content)), turn);
  byId("message").value = "";
  byId("send").disabled = true;
  running = new AbortController();
  try {
    messages = [...asked, await answer(asked, turn, running.signal)];
  } catch (error) {
    turn.append(element("p", "error", error.message));
  }
  byId("send").disabled = false;
  scrollDown();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
});
