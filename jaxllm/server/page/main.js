// The composer and its buttons, and a reply from its request to its end.

import * as api from "./api.js";
import { server, watch } from "./connection.js";
import { conversations } from "./conversation.js";
import { byId, count } from "./dom.js";
import { drawTurns, throttled } from "./log.js";
import { complain } from "./notice.js";
import * as settings from "./settings.js";
import { load, save } from "./store.js";
import { chatMessages, gatherer, newTurn, rawPrompt, reopened, textOf } from "./turn.js";

const message = byId("message");
// The reply under way: its conversation, the turns with it, and the means to stop it. Until its
// first token, `typed` holds the message that it took from the composer.
let writing = null;

const current = () => writing?.conversation ?? conversations[settings.fields.mode.value];
const joined = (...texts) => texts.filter(Boolean).join("\n\n");
const saveDraft = () => save("draft", joined(writing?.typed, message.value));

function refresh() {
  const { mode, turns, earlier, undone } = current();
  const [idle, last] = [!writing, turns.at(-1)];
  const ready = idle && server.state === "ready";
  const enabled = {
    send: ready,
    stop: writing,
    again: ready && last,
    continue: ready && last && (last.ending || mode === "text"),
    edit: idle && last,
    clear: idle && last,
    undo: idle && earlier.length,
    redo: idle && undone.length,
  };
  const focused = document.activeElement;
  for (const [id, on] of Object.entries(enabled)) byId(id).disabled = !on;
  if (focused.disabled) message.focus({ preventScroll: true });
  settings.fields.mode.disabled = !idle;
  document.body.dataset.mode = mode;
  message.placeholder = mode === "chat" ? "Write a message" : "Write a text for the model to continue";
  byId("log").ariaBusy = !idle;
  drawTurns(writing?.turns ?? turns, writing);
}

function toComposer(text) {
  message.value = joined(text, message.value);
  saveDraft();
}

// A shift keeps the system prompt, up to half the context, unless the server says what to keep.
async function* chat(messages, options, signal) {
  const keeps = options.context_shift && !server.keep;
  const n_keep = keeps ? Math.min(await api.systemLength(messages, options, signal), server.context >> 1) : undefined;
  yield* api.chat(messages, { ...options, n_keep }, signal);
}

function request({ mode }, turns, options, signal) {
  const last = turns.at(-1);
  if (mode === "text") return api.complete(rawPrompt(last, server.model), options, signal);
  const going = last.pieces.length && { continue_final_message: true, add_generation_prompt: false };
  return chat(chatMessages(settings.fields.system.value, turns), { ...options, ...going }, signal);
}

// Leaves out the older half of the history, if there is any, and otherwise lets the context shift.
function offerRoom(text, history, retry) {
  const sent = current().mode === "chat" ? history.filter((turn) => !turn.omitted) : [];
  const older = sent.slice(0, Math.ceil(sent.length / 2));
  function action() {
    if (!older.length) settings.set("context_shift", true);
    retry(history.map((turn) => (older.includes(turn) ? { ...turn, omitted: true } : turn)));
  }
  complain(text, { label: older.length ? "Leave out the oldest turns" : "Shift the context", action });
}

// Writes a reply into `turn`, which follows `history`. One that gets no token changes nothing.
async function write(history, turn, typed = "") {
  const options = settings.options();
  if (!options || writing) return;
  const [conversation, turns, controller] = [current(), [...history, turn], new AbortController()];
  const stream = request(conversation, turns, options, controller.signal);
  const [pieces, draw, before] = [gatherer(turn.pieces), throttled(refresh), { ...turn, pieces: [...turn.pieces] }];
  Object.assign(turn, { seeds: [...turn.seeds, options.seed], speed: [], ending: "interrupted" });
  if (turn.model !== server.model) turn.model = ""; // Its tokens are now of two models.
  writing = { conversation, turns, controller, typed, begun: false };
  if (typed) message.value = "";
  complain("");
  refresh();

  let [limited, full, failure] = [false, false, null];
  try {
    for await (const event of stream) {
      pieces.add(event);
      limited ||= event.limited;
      if (event.timings) full = finish(turn, event.timings, limited, options);
      if (!writing.begun && (event.timings || turn.pieces.length > before.pieces.length)) {
        Object.assign(writing, { begun: true, typed: "" });
        saveReply();
        saveDraft();
      }
      draw();
    }
  } catch (error) {
    if (controller.signal.aborted) turn.ending = "stopped";
    else failure = error;
  }
  pieces.close();
  const { begun } = writing;
  writing = null;
  if (begun) conversation.change(turns);
  else if (typed) toComposer(typed);

  if (full) offerRoom("The context is full.", history, (kept) => write(kept, reopened(turn)));
  else if (failure?.tooLong) offerRoom(failure.message, history, typed ? send : (kept) => write(kept, before));
  else if (failure) complain(failure.message);
  refresh();
}

// Notes how fast a reply came and why it ended. Returns whether the context is full.
function finish(turn, { cache_n, prompt_n, predicted_n, predicted_per_second }, limited, options) {
  const full = limited && !options.context_shift && cache_n + prompt_n + predicted_n >= server.context;
  turn.speed = [
    `${count(predicted_n)} tokens at ${predicted_per_second.toFixed(0)}/s`,
    `prompt ${count(cache_n)} cached + ${count(prompt_n)}`,
  ];
  if (full) turn.ending = "filled the context";
  else if (!limited) turn.ending = "";
  else turn.ending = `reached the ${predicted_n >= server.cap ? "server's " : ""}limit of ${count(predicted_n)} tokens`;
  return full;
}

function saveReply() {
  if (writing?.begun) writing.conversation.save(writing.turns);
}

function send(history = current().turns) {
  const text = message.value;
  if (server.state === "ready" && text.trim()) write(history, newTurn(text, server.model), text);
}

const ACTIONS = {
  again: ({ turns }) => write(turns.slice(0, -1), newTurn(turns.at(-1).question, server.model)),
  continue: ({ turns }) => write(turns.slice(0, -1), reopened(turns.at(-1))),
  edit(conversation) {
    const last = conversation.turns.at(-1);
    toComposer(last.question + (conversation.mode === "text" ? textOf(last) : ""));
    conversation.change(conversation.turns.slice(0, -1));
    message.focus();
  },
  clear: (conversation) => conversation.change([]),
  undo: (conversation) => conversation.undo(),
  redo: (conversation) => conversation.redo(),
  stop: () => writing.controller.abort(),
};

for (const [id, action] of Object.entries(ACTIONS)) {
  byId(id).onclick = () => {
    complain("");
    action(current());
    refresh();
  };
}
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
message.oninput = saveDraft;
// The second half of a double click lands on a disabled button, and must not take the focus away.
for (const bar of document.querySelectorAll("nav, .actions")) {
  bar.onmousedown = (event) => event.target.matches("button") || event.preventDefault();
}
settings.form.addEventListener("input", () => {
  complain("");
  refresh();
});
addEventListener("pagehide", saveReply);
document.addEventListener("visibilitychange", saveReply); // a phone may end a hidden page unannounced

message.value = joined(load("draft", "string", ""), message.value); // typed while the page loaded
refresh();
watch(
  (changed) => {
    if (changed && server.state === "ready") complain("");
    refresh();
  },
  () => (writing ? 200 : 600),
);
