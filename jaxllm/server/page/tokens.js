// Tokens coloured by probability, and the box of their alternatives.

import { byId, element } from "./dom.js";

const box = byId("alternatives");
const described = new WeakMap();
let current = null;

export function tokenSpan(text, token) {
  const span = element("span", { className: "token" }, text);
  span.style.setProperty("--surprise", Math.min(-token.logprob / Math.log(200), 1).toFixed(3));
  described.set(span, token);
  return span;
}

function spelled({ token, bytes }) {
  if (token.includes("\ufffd")) return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  return token.replaceAll(" ", "\u00b7").replaceAll("\n", "\\n").replaceAll("\t", "\\t");
}

function row(token, chosen) {
  const percent = 100 * Math.exp(token.logprob);
  const figure = percent < 0.05 ? "<0.1" : percent.toFixed(1);
  const className = token.id === chosen.id ? "chosen" : "";
  const line = element("div", { className }, element("code", {}, spelled(token)), `${figure}%`);
  line.style.setProperty("--share", `${percent}%`);
  return line;
}

function show(span) {
  current?.classList.remove("current");
  current = described.has(span) ? span : null;
  box.hidden = !current;
  if (!current) return;
  span.classList.add("current");
  const token = described.get(span);
  const listed = token.top_logprobs.some((other) => other.id === token.id);
  const rows = [...token.top_logprobs, ...(listed ? [] : [token])].map((other) => row(other, token));
  const facts = [`id ${token.id}`, `${(-token.logprob / Math.LN2).toFixed(2)} bits`];
  if ("mu" in token) facts.push(`mu ${token.mu.toFixed(2)}`);
  box.replaceChildren(...rows, element("p", {}, facts.join(" \u00b7 ")));

  const place = span.getBoundingClientRect();
  const fitsBelow = place.bottom + box.offsetHeight + 12 < innerHeight;
  const rightmost = byId("log").getBoundingClientRect().right - box.offsetWidth - 8;
  box.style.left = `${Math.max(Math.min(place.left, rightmost), 8)}px`;
  box.style.top = `${fitsBelow ? place.bottom + 6 : Math.max(place.top - box.offsetHeight - 6, 8)}px`;
}

// In a reply that has the focus, the arrow keys go from token to token.
function onKey(event) {
  if (event.key === "Escape") show(null);
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const spans = [...event.target.querySelectorAll(":scope > .token")];
  if (!step || !spans.length) return;
  const place = spans.indexOf(current);
  show(spans.at(place < 0 ? Math.min(step, 0) : (place + step) % spans.length));
}

addEventListener("pointerover", (event) => show(event.target));
addEventListener("scroll", () => show(null), { capture: true });
byId("log").addEventListener("keydown", onKey);
