// The map of the cache: a square for each cell, in the colour of the sequence that holds it.

import { byId, count, element } from "./dom.js";

const [FREE, SHARED] = [-1, -2];
const MOST_SQUARES = 8192;

const colour = (id) => `oklch(0.68 0.15 ${(255 + 137.5 * id) % 360})`;

// Cells are handed out from the start, so the map shows a power of two that holds all in use.
function extent({ cells, sequences }) {
  const runs = sequences.flatMap((sequence) => sequence.runs);
  const end = runs.reduce((end, [first, length]) => Math.max(end, first + length), 512);
  return Math.min(2 ** Math.ceil(Math.log2(end)), cells);
}

function owners(sequences, squares, cellsEach) {
  const owner = new Int32Array(squares).fill(FREE);
  for (const { id, runs } of sequences) {
    for (const [first, length] of runs) {
      for (let at = Math.floor(first / cellsEach); at * cellsEach < first + length; at++) {
        owner[at] = owner[at] === FREE || owner[at] === id ? id : SHARED;
      }
    }
  }
  return owner;
}

function paint(owner) {
  const canvas = byId("cells");
  const columns = owner.length > 1024 ? (owner.length > 4096 ? 128 : 64) : 32;
  const size = Math.max(Math.round((canvas.clientWidth * devicePixelRatio) / columns), 2);
  const gap = Math.max(Math.floor(size / 8), 1);
  canvas.width = columns * size - gap;
  canvas.height = Math.ceil(owner.length / columns) * size - gap;
  const style = getComputedStyle(canvas);
  const plain = { [FREE]: style.getPropertyValue("--free"), [SHARED]: style.getPropertyValue("--shared") };
  const pen = canvas.getContext("2d");
  owner.forEach((id, at) => {
    pen.fillStyle = plain[id] ?? colour(id);
    pen.fillRect((at % columns) * size, Math.floor(at / columns) * size, size - gap, size - gap);
  });
}

function entry(swatchColour, name, state, size) {
  const swatch = element("i");
  swatch.style.background = swatchColour;
  const tag = element("span", { className: `tag ${state}` }, state);
  return element("li", {}, swatch, name, tag, element("span", { className: "size" }, size));
}

export function drawCells(map) {
  const shown = extent(map);
  const cellsEach = Math.ceil(shown / MOST_SQUARES);
  const owner = owners(map.sequences, Math.ceil(shown / cellsEach), cellsEach);
  paint(owner);

  byId("cells-used").textContent = `${count(map.used)} of ${count(map.cells)} in use`;
  byId("cells-note").textContent = [
    shown < map.cells && `The first ${count(shown)} cells; the rest are free.`,
    cellsEach > 1 && `A square is ${cellsEach} cells.`,
    map.waiting && `${count(map.waiting)} waiting.`,
  ].filter(Boolean).join(" ");
  const entries = map.sequences.map(({ id, running, tokens, true_prefix }) => {
    const name = `Sequence ${id}${true_prefix < tokens ? ", shifted" : ""}`;
    return entry(colour(id), name, running ? "running" : "cached", count(tokens));
  });
  if (owner.includes(SHARED)) entries.push(entry("var(--shared)", "Held by several", "", ""));
  byId("sequences").replaceChildren(...entries);
}
