// An agent of two steps on the Vercel AI SDK. Its arguments: a provider, a base URL and a task.
import { readFile } from "node:fs/promises";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, baseURL, prompt] = process.argv.slice(1);
const models = {
  compatible: createOpenAICompatible({ name: "llamakv", baseURL, includeUsage: true }),
  responses: createOpenAI({ baseURL, apiKey: "none" }),
  anthropic: createAnthropic({ baseURL, apiKey: "none" }),
};
const read = tool({
  description: "Read a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => readFile(path, "utf8"),
});
const result = streamText({
  model: models[provider]("local"),
  prompt,
  tools: { read },
  stopWhen: stepCountIs(2),
  maxRetries: 0,
  onError: ({ error }) => {
    throw error;
  },
});
for await (const text of result.textStream) process.stdout.write(text);
