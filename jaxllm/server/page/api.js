// Calls to the server. Paths are relative, so that the page works behind a proxy's prefix.

const ALTERNATIVES = 8;
let key = ""; // never stored: whatever is served from this port next could read it

export function useKey(text) {
  key = text.trim();
}

function refusal({ message, code, type }, status) {
  const tooLong = code === "context_length_exceeded" || type === "exceed_context_size_error";
  return Object.assign(new Error(message), { status, tooLong });
}

function lost() {
  throw new Error("The connection to the server was lost.");
}

async function call(path, details = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...details, headers }).catch(lost);
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's refusal need not be JSON
  const error = body?.error?.message ? body.error : { message: `the server answered ${response.status}` };
  throw refusal(error, response.status);
}

export const get = async (path) => (await call(path)).json();

const post = (path, request, signal) => call(path, { method: "POST", body: JSON.stringify(request), signal });

// How many tokens come before the text of the first turn: the system prompt, given or the template's.
export async function systemLength(messages, { chat_template_kwargs }, signal) {
  const ask = async (path, request) => (await post(path, request, signal)).json();
  async function tokensWith(content) {
    const head = [...messages.filter(({ role }) => role === "system"), { role: "user", content }];
    const { prompt } = await ask("apply-template", { messages: head, chat_template_kwargs });
    return (await ask("tokenize", { content: prompt })).tokens;
  }
  const [a, b] = await Promise.all(["a", "1"].map(tokensWith));
  return Math.max(a.findIndex((id, at) => id !== b[at]), 0);
}

// The last event has the timings, so a stream that ends without them was cut.
async function* events(path, request, signal) {
  const response = await post(path, { ...request, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost();
    const lines = (rest + value).split("\n\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw refusal(event.error);
      yield event;
      if (event.timings) return;
    }
  }
}

// Both of these yield {thought, text, tokens, limited, timings}, each where an event has it.
export async function* chat(messages, options, signal) {
  const extras = { logprobs: true, top_logprobs: ALTERNATIVES, stream_options: { include_usage: true } };
  for await (const event of events("v1/chat/completions", { messages, ...options, ...extras }, signal)) {
    const [choice] = event.choices;
    yield {
      thought: choice?.delta.reasoning_content,
      text: choice?.delta.content,
      tokens: choice?.logprobs?.content,
      limited: choice?.finish_reason === "length",
      timings: event.timings,
    };
  }
}

export async function* complete(prompt, options, signal) {
  for await (const event of events("completion", { prompt, ...options, n_probs: ALTERNATIVES }, signal)) {
    yield {
      text: event.content,
      tokens: event.completion_probabilities,
      limited: event.stop_type === "limit",
      timings: event.timings,
    };
  }
}
