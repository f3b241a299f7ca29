// The chart of mirostat's mu after each token of the latest reply.

import { byId } from "./dom.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [30, 294, 8, 100];

function shape(tag, attributes, text = "") {
  const node = document.createElementNS(byId("mu").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(text);
  return node;
}

export function drawMu(values) {
  const chart = byId("mu");
  chart.toggleAttribute("hidden", !values.length);
  byId("mu-note").hidden = values.length > 0;
  byId("mu-now").textContent = values.length ? `${values.at(-1).toFixed(2)} bits` : "";
  if (!values.length) return;

  const low = Math.floor(values.reduce((a, b) => Math.min(a, b)));
  const high = Math.floor(values.reduce((a, b) => Math.max(a, b))) + 1;
  const x = (index) => LEFT + ((RIGHT - LEFT) * index) / Math.max(values.length - 1, 1);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low);
  const levels = [low, (low + high) / 2, high].flatMap((level) => [
    shape("line", { x1: LEFT, x2: RIGHT, y1: y(level), y2: y(level) }),
    shape("text", { x: LEFT - 5, y: y(level) + 3, "text-anchor": "end" }, level),
  ]);
  chart.replaceChildren(
    ...levels,
    shape("text", { x: LEFT, y: BOTTOM + 15 }, "token 1"),
    shape("text", { x: RIGHT, y: BOTTOM + 15, "text-anchor": "end" }, values.length),
    shape("polyline", { points: values.map((value, index) => `${x(index)},${y(value)}`).join(" ") }),
    shape("circle", { cx: x(values.length - 1), cy: y(values.at(-1)), r: 3 }),
  );
}
