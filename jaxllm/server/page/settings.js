import { byId, element } from "./dom.js";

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

const form = byId("settings");
export const fields = form.elements;

function slider([name, label, min, max, step]) {
  const range = element("input", { type: "range", min, max, step, tabIndex: -1, ariaHidden: true });
  const number = element("input", { type: "number", name, min: 0, step: "any", required: true });
  range.oninput = () => (number.value = range.value);
  number.oninput = () => (range.value = number.value);
  return element("label", { className: "slider" }, label, number, range);
}

// Mirostat replaces every filter but the temperature.
function dimUnused() {
  const steered = fields.mirostat.value !== "0";
  for (const [name] of FILTERS.slice(1)) fields[name].parentNode.classList.toggle("unused", steered);
  for (const [name] of STEERING) fields[name].parentNode.classList.toggle("unused", !steered);
  fields.system.disabled = fields.mode.value !== "chat";
}

export function adopt(props) {
  const { params } = props.default_generation_settings;
  for (const [name] of [...FILTERS, ...STEERING]) {
    fields[name].value = Math.max(params[name], 0); // a top-k of -1 is off, as 0 is
    fields[name].oninput();
  }
  fields.mirostat.value = params.mirostat;
  if (params.seed >= 0) fields.seed.value = params.seed;
  if (!props.chat_template) Object.assign(fields.mode, { value: "text", disabled: true });
  dimUnused();
}

// The request's fields, or null after pointing at one that is invalid.
export function options() {
  if (!form.reportValidity()) return null;
  const names = ["seed", "max_tokens", "mirostat", ...[...FILTERS, ...STEERING].map(([name]) => name)];
  const given = names.filter((name) => fields[name].value !== "");
  return Object.fromEntries(given.map((name) => [name, Number(fields[name].value)]));
}

byId("filters").append(...FILTERS.map(slider));
byId("steering").append(...STEERING.map(slider));
form.onchange = dimUnused;
form.onsubmit = (event) => event.preventDefault();
