// Text coloured by its probability, and the box of the alternatives.

import { byId, element } from "./dom.js";

const box = byId("alternatives");
const described = new WeakMap();
let current = null;

const total = (tokens) => tokens.reduce((sum, token) => sum + token.logprob, 0);

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return `${value < 0.05 ? "<0.1" : value.toFixed(1)}%`;
}

export function tokenSpan({ text, tokens }) {
  const span = element("span", { className: "token" }, text);
  span.style.setProperty("--surprise", Math.min(-total(tokens) / Math.log(200), 1).toFixed(3));
  if (tokens.length) described.set(span, tokens);
  return span;
}

function row(choice, chosen) {
  const className = choice.id === chosen.id ? "chosen" : "";
  const line = element("div", { className }, element("code", {}, choice.name), percent(choice.logprob));
  line.style.setProperty("--share", `${100 * Math.exp(choice.logprob)}%`);
  return line;
}

function table(token, most) {
  const top = token.top.slice(0, most);
  const choices = top.some(({ id }) => id === token.id) ? top : [...top, token];
  const facts = [`id ${token.id}`, `${(-token.logprob / Math.LN2).toFixed(2)} bits`];
  if (Number.isFinite(token.mu)) facts.push(`mu ${token.mu.toFixed(2)}`);
  return [...choices.map((choice) => row(choice, token)), element("p", {}, facts.join(" \u00b7 "))];
}

// Puts the box beside its token, or away if that has left the view.
function place() {
  if (!current) return;
  const [token, log] = [current, byId("log")].map((node) => node.getBoundingClientRect());
  if (token.bottom < Math.max(log.top, 0) || token.top > Math.min(log.bottom, innerHeight)) return inspect(null);
  const fitsBelow = token.bottom + box.offsetHeight + 12 < Math.min(log.bottom, innerHeight) || token.top < box.offsetHeight;
  box.style.left = `${Math.max(Math.min(token.left, log.right - box.offsetWidth - 8), 8)}px`;
  box.style.top = `${fitsBelow ? token.bottom + 6 : Math.max(token.top - box.offsetHeight - 6, 8)}px`;
}

export function inspect(span) {
  if (span === current) return;
  current?.classList.remove("current");
  current = described.has(span) ? span : null;
  box.hidden = !current;
  if (!current) return;
  span.classList.add("current");
  const tokens = described.get(span);
  box.replaceChildren(...tokens.flatMap((token) => table(token, Math.ceil(8 / tokens.length))));
  if (tokens.length > 1) box.prepend(element("h3", {}, `${tokens.length} tokens, together ${percent(total(tokens))}`));
  place();
}

function onKey(event) {
  const spans = [...event.target.children].filter((span) => described.has(span));
  const at = spans.indexOf(current);
  const next = { ArrowLeft: Math.max(at, 0) - 1, ArrowRight: (at + 1) % spans.length, Home: 0, End: -1 }[event.key];
  if (next === undefined || !spans.length || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  spans.at(next).scrollIntoView({ block: "nearest" });
  inspect(spans.at(next));
}

// Not `pointerover`, which also fires when the keyboard scrolls the text under a resting pointer.
for (const name of ["pointermove", "pointerup"]) addEventListener(name, (event) => inspect(event.target));
for (const name of ["scroll", "resize"]) addEventListener(name, place, { capture: true });
addEventListener("focusout", () => inspect(null));
addEventListener("keydown", (event) => event.key === "Escape" && inspect(null));
document.documentElement.addEventListener("mouseleave", () => inspect(null));
byId("log").addEventListener("keydown", onKey);
