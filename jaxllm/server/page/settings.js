// The settings. Only those that the user has changed are kept; the rest follow the server.

import { byId, count, element } from "./dom.js";
import { load, save } from "./store.js";

// Each slider's field, label, lowest and highest value, and step.
const FILTERS = [
  ["temperature", "Temperature", 0, 2, 0.05],
  ["top_k", "Top-k", 0, 200, 1],
  ["top_p", "Top-p", 0, 1, 0.01],
  ["min_p", "Min-p", 0, 1, 0.01],
  ["typical_p", "Typical", 0, 1, 0.01],
  ["repeat_penalty", "Repeat penalty", 1, 2, 0.01],
  ["dry_multiplier", "DRY", 0, 2, 0.05],
  ["xtc_probability", "XTC", 0, 1, 0.05],
];
const STEERING = [
  ["mirostat_tau", "Tau", 0, 10, 0.1],
  ["mirostat_eta", "Eta", 0, 1, 0.01],
];
const SLIDERS = [...FILTERS, ...STEERING].map(([name]) => name);

export const form = byId("settings");
export const fields = form.elements;
let changed = load("settings", "object", {});
let defaults = { mode: "chat", system: "", thinking: "", max_tokens: 1024 };
let canChat = true;

function slider([name, label, min, max, step]) {
  const range = element("input", { type: "range", min, max, step, tabIndex: -1, ariaHidden: true });
  const number = element("input", { type: "number", name, min: 0, step: "any", required: true });
  range.oninput = () => set(name, range.value);
  return element("label", { className: "slider" }, label, number, range);
}

// Mirostat replaces every filter but the temperature.
function dimUnused() {
  const steered = fields.mirostat.value !== "0";
  for (const [name] of FILTERS.slice(1)) fields[name].parentNode.classList.toggle("unused", steered);
  for (const [name] of STEERING) fields[name].parentNode.classList.toggle("unused", !steered);
  for (const name of SLIDERS) fields[name].nextSibling.value = fields[name].value;
  fields.system.disabled = fields.thinking.disabled = fields.mode.value !== "chat";
}

function fill() {
  for (const [name, value] of Object.entries(defaults)) {
    fields[name].value = changed[name] ?? value;
    if (fields[name].selectedIndex < 0) fields[name].value = value;
  }
  if (!canChat) fields.mode.value = "text";
  fields.mode.options[0].disabled = !canChat;
  dimUnused();
}

export function set(name, value) {
  fields[name].value = value;
  fields[name].dispatchEvent(new Event("input", { bubbles: true }));
}

export function adopt(props) {
  const { params } = props.default_generation_settings;
  defaults = {
    ...defaults,
    ...Object.fromEntries(SLIDERS.map((name) => [name, Math.max(params[name], 0)])), // top-k -1 is 0
    mirostat: params.mirostat,
    context_shift: params.context_shift,
    seed: params.seed >= 0 ? params.seed : "",
    max_tokens: params.n_predict >= 0 ? params.n_predict : 1024,
  };
  canChat = Boolean(props.chat_template);
  fields.thinking.parentNode.hidden = !props.chat_template.includes("enable_thinking");
  byId("cap").textContent = params.n_predict >= 0 ? `This server writes at most ${count(params.n_predict)} tokens a reply.` : "";
  fill();
}

// The request's fields, or null after pointing at one that is invalid. The page draws the seed
// itself, so that it knows the seed of a reply that never ends.
export function options() {
  if (!form.reportValidity()) return null;
  const given = ["seed", "max_tokens", "mirostat", ...SLIDERS].filter((name) => fields[name].value !== "");
  const { thinking, context_shift } = fields;
  return {
    seed: Math.floor(Math.random() * 2 ** 31),
    ...Object.fromEntries(given.map((name) => [name, Number(fields[name].value)])),
    context_shift: context_shift.value === "true",
    ...(thinking.value && !thinking.disabled && { chat_template_kwargs: { enable_thinking: thinking.value === "true" } }),
  };
}

byId("filters").append(...FILTERS.map(slider));
byId("steering").append(...STEERING.map(slider));
form.onsubmit = (event) => event.preventDefault();
form.addEventListener("input", ({ target }) => {
  if (target.name) save("settings", (changed = { ...changed, [target.name]: target.value }));
  dimUnused();
});
byId("defaults").onclick = () => {
  changed = { mode: changed.mode, system: changed.system };
  fill();
  form.dispatchEvent(new Event("input"));
  save("settings", changed);
};
fill();
