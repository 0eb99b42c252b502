// The Vercel AI SDK on each of its three APIs: a stream in which the model calls a tool and goes on.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { ADDRESS, KEY, MODEL, PROMPT } = process.env;
const baseURL = `${ADDRESS}/v1`;
const responses = createOpenAI({ baseURL, apiKey: KEY });
// vLLM itself takes no x-api-key, which is where `apiKey` would go.
const messages = createAnthropic({ baseURL, authToken: KEY });
const weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => (console.log(`Sunny in ${city}.`), "Sunny."),
});

export async function run(chatModel) {
  for (const model of [chatModel, responses(MODEL), messages(MODEL)]) {
    const answer = streamText({
      model,
      prompt: PROMPT,
      tools: { weather },
      stopWhen: stepCountIs(2),
      maxOutputTokens: 100,
      providerOptions: { openai: { store: false } },
      onError: ({ error }) => (console.error(error), process.exit(1)),
    });
    console.log(await answer.text, (await answer.totalUsage).totalTokens);
  }
}
