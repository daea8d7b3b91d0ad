// The chat box. Under each answer it says how much of the prompt was cached, and where.

import { accepted, byId, count, element, percent, request, segments } from "./page.js";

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
  const text = element("p", "");
  turn.replaceChildren(text, element("p", "note waiting", "Waiting for an answer…"));
  scrollDown();
  const body = JSON.stringify({
    messages: asked,
    max_tokens: MAX_TOKENS,
    temperature: TEMPERATURE,
    stream: true,
    stream_options: { include_usage: true },
  });
  const start = performance.now();
  const response = await accepted(await request("v1/chat/completions", { method: "POST", body, signal }));
  let content = "";
  let waitMs, usage, finish;
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    turn.querySelector(".waiting")?.remove();
    waitMs ??= performance.now() - start;
    usage = event.usage ?? usage;
    finish = event.choices[0]?.finish_reason ?? finish;
    const delta = event.choices[0]?.delta ?? {};
    if (delta.reasoning_content) text.append(element("em", "note", delta.reasoning_content));
    if (delta.content) text.append(delta.content);
    content += delta.content ?? "";
    scrollDown();
  }
  if (!usage) throw new Error("The answer was cut off.");
  if (finish === "length") turn.append(element("p", "note cut", `… stopped at the limit of ${MAX_TOKENS} tokens`));
  turn.append(receipt(usage, response.headers.get("x-warmfleet-worker"), waitMs));
  return { role: "assistant", content };
}

// Have `content` answered in `turn`. It joins the chat only once it has a whole answer.
async function send(content, turn) {
  const asked = [...messages, { role: "user", content }];
  const { signal } = setRunning(new AbortController());
  byId("turns").querySelector(".retry")?.remove(); // Only the latest turn can be tried again.
  try {
    const reply = await answer(asked, turn, signal);
    if (!signal.aborted) messages = [...asked, reply];
  } catch (error) {
    const retry = element("button", "quiet retry", "Retry");
    retry.addEventListener("click", () => {
      byId("message").focus();
      send(content, turn);
    });
    turn.querySelector(".waiting")?.remove();
    turn.append(element("p", "error", error.message), retry);
  }
  if (!signal.aborted) setRunning(null);
  scrollDown();
}

// A button that is really disabled would lose the focus.
function setRunning(controller) {
  byId("send").ariaDisabled = String(controller !== null);
  return (running = controller);
}

function scrollDown() {
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

export function clearChat() {
  running?.abort();
  setRunning(null);
  messages = [];
  byId("turns").replaceChildren();
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return;
  const content = byId("message").value;
  const turn = element("li", "assistant");
  byId("turns").append(element("li", "user", element("p", "", content)), turn);
  byId("message").value = "";
  send(content, turn);
});

byId("clear").addEventListener("click", clearChat);
