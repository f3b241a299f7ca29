// Calls to the server. Paths are relative, so that the page works behind a proxy's prefix.

let key = "";

export function useKey(text) {
  key = text.trim();
}

const failure = (error, status) => Object.assign(new Error(error.message), { status });

async function call(path, details = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...details, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's refusal need not be JSON
  throw failure(body?.error ?? { message: `the server answered ${response.status}` }, response.status);
}

export const get = async (path) => (await call(path)).json();

async function* events(path, request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line !== "data: [DONE]")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw failure(event.error);
      yield event;
    }
  }
}

const ALTERNATIVES = 8;

// Both of these yield {text, token} for each token, and {seed}, {reason} or {timings} when known.
export async function* chat(messages, options, signal) {
  const extras = { logprobs: true, top_logprobs: ALTERNATIVES, stream_options: { include_usage: true } };
  for await (const event of events("v1/chat/completions", { messages, ...options, ...extras }, signal)) {
    const [choice] = event.choices;
    yield {
      text: choice?.delta.content,
      token: choice?.logprobs?.content[0],
      reason: choice?.finish_reason,
      seed: event.seed,
      timings: event.timings,
    };
  }
}

export async function* complete(prompt, options, signal) {
  for await (const event of events("completion", { prompt, ...options, n_probs: ALTERNATIVES }, signal)) {
    yield {
      text: event.content,
      token: event.completion_probabilities[0],
      reason: event.stop_type === "limit" ? "length" : undefined,
      seed: event.generation_settings?.seed,
      timings: event.timings,
    };
  }
}
