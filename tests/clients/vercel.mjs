// An agent in Vercel's AI SDK: `node vercel.mjs PROVIDER MODEL TASK`.
import { readFileSync } from "node:fs";
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, model, prompt] = process.argv.slice(2);
const read_note = tool({
  description: "Read a note.",
  inputSchema: z.object({
    path: z.string(),
    part: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("whole") }),
      z.object({ kind: z.literal("head"), lines: z.number() }),
    ]),
    labels: z.record(z.string(), z.number()).optional(),
  }),
  execute: async ({ path }) => readFileSync(path, "utf8"),
});
const result = streamText({
  model: { openai, chat: openai.chat, anthropic }[provider](model),
  system: "Be brief.",
  prompt,
  tools: { read_note },
  stopWhen: stepCountIs(5),
  onError: ({ error }) => { throw error; },
});
console.log(await result.text);
