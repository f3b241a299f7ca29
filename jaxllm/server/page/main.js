import * as api from "./api.js";
import { drawCells } from "./cells.js";
import { byId, count, element } from "./dom.js";
import { drawMu } from "./mu.js";
import * as settings from "./settings.js";
import { tokenSpan } from "./tokens.js";

const [log, message] = [byId("log"), byId("message")];
const turns = []; // each has a question, an answer, and the node that shows both
let writing = null; // the AbortController of the reply under way
let ready = false;

function refresh() {
  byId("welcome").hidden = turns.length > 0;
  byId("send").textContent = writing ? "Stop" : "Send";
  byId("send").disabled = !ready && !writing;
  byId("again").disabled = byId("clear").disabled = Boolean(writing) || !turns.length;
  log.ariaBusy = Boolean(writing);
}

function complain(text) {
  Object.assign(byId("error"), { textContent: text, hidden: !text });
}

function request(question, history, options) {
  const { mode, system } = settings.fields;
  if (mode.value === "text") return api.complete(question, options, writing.signal);
  const messages = [
    ...(system.value ? [{ role: "system", content: system.value }] : []),
    ...history.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answer },
    ]),
    { role: "user", content: question },
  ];
  return api.chat(messages, options, writing.signal);
}

function footer({ seed, reason, timings }) {
  const facts = [];
  if (seed !== undefined) {
    const reuse = () => (settings.fields.seed.value = seed);
    facts.push(element("button", { title: "Use this seed", onclick: reuse }, `seed ${seed}`));
  }
  if (timings) {
    facts.push(
      `${count(timings.predicted_n)} tokens at ${timings.predicted_per_second.toFixed(0)}/s`,
      `prompt ${count(timings.cache_n)} cached + ${count(timings.prompt_n)}`,
    );
  }
  if (reason === "length" || !timings) facts.push(timings ? "reached the limit" : "stopped");
  return element("footer", {}, ...facts.map((fact) => element("span", {}, fact)));
}

// Follows the end of the log, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

// Shows a reply's tokens in batches. Laying out a long text is slow, so the slower it gets, the
// longer the pause between batches, and the page stays responsive however fast tokens come.
function painter(reply) {
  const [unseen, mus] = [new DocumentFragment(), []];
  let [timer, pause] = [null, 0];
  function flush() {
    clearTimeout(timer);
    timer = null;
    const started = performance.now();
    drawMu(mus);
    following(() => reply.append(unseen));
    pause = 20 + 8 * (performance.now() - started);
  }
  function add(text, token) {
    if (text) unseen.append(token ? tokenSpan(text, token) : text);
    if (token && "mu" in token) mus.push(token.mu);
    timer ??= setTimeout(flush, pause);
  }
  return { add, flush };
}

// With `again`, the reply takes the place of the last. A refused request changes nothing.
async function ask(question, again) {
  const options = settings.options();
  if (!options) return;
  const reply = element("div", { className: "reply", tabIndex: 0 });
  const node = element("article", {}, element("div", { className: "question" }, question), reply);
  const turn = { question, answer: "", node };
  const replaced = again ? turns.pop() : null;
  const [facts, paint] = [{}, painter(reply)];
  writing = new AbortController();
  const stream = request(question, turns, options);
  replaced?.node.remove();
  if (!again) message.value = "";
  turns.push(turn);
  log.append(node);
  complain("");
  refresh();
  drawMu([]);
  log.scrollTop = log.scrollHeight;
  try {
    for await (const { text = "", token, ...news } of stream) {
      for (const [name, value] of Object.entries(news)) facts[name] = value ?? facts[name];
      turn.answer += text;
      paint.add(text, token);
    }
  } catch (error) {
    if (!writing.signal.aborted) complain(error.message);
  }
  paint.flush();
  if (turn.answer || facts.timings) {
    following(() => node.append(footer(facts)));
  } else {
    turns.pop().node.remove();
    if (replaced) {
      turns.push(replaced);
      log.append(replaced.node);
    } else {
      message.value ||= question;
    }
  }
  writing = null;
  refresh();
}

let adopted = false;

async function poll() {
  let state = "ready";
  try {
    if (!ready) {
      const props = await api.get("props");
      const context = count(props.default_generation_settings.n_ctx);
      byId("model").textContent = `${props.model_alias} \u00b7 context ${context}`;
      if (!adopted) settings.adopt(props);
      adopted = true;
    }
    if (!document.hidden) drawCells(await api.get("cells"));
  } catch (error) {
    state = { 401: "locked", 503: "loading" }[error.status] ?? "offline";
  }
  ready = state === "ready";
  if (byId("status").textContent !== state) {
    Object.assign(byId("status"), { textContent: state, className: state });
  }
  byId("unlock").hidden = state !== "locked";
  byId("composer").hidden = state === "locked";
  refresh();
  setTimeout(poll, writing ? 200 : 600);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (writing) writing.abort();
  else if (ready && message.value.trim()) ask(message.value, false);
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!writing) byId("composer").requestSubmit();
};
byId("again").onclick = () => ask(turns.at(-1).question, true);
byId("clear").onclick = () => {
  for (const turn of turns.splice(0)) turn.node.remove();
  complain("");
  drawMu([]);
  refresh();
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  api.useKey(byId("key").value);
  Object.assign(byId("key"), { value: "", placeholder: "Checking; if this stays, the key was wrong" });
};
poll();
