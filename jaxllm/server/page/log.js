// Draws the turns.

import { byId, element } from "./dom.js";
import { drawMu } from "./mu.js";
import { set } from "./settings.js";
import { inspect, tokenSpan } from "./tokens.js";

// Markdown's fenced blocks, closed or not yet, and its inline code.
const CODE = /^[ \t]*(`{3,}|~{3,})[^`\n]*$[^]*?(?:^[ \t]*\1|(?![^]))|(`+)[^`\n]+\2/gm;
const [log, list] = [byId("log"), byId("turns")];
const views = new WeakMap();

// A span is code if any of it is.
function markCode(parent) {
  const blocks = parent.textContent.matchAll(CODE);
  let [block, end] = [blocks.next().value, 0];
  for (const span of parent.children) {
    while (block && block.index + block[0].length <= end) block = blocks.next().value;
    end += span.textContent.length;
    span.classList.toggle("code", block?.index < end);
  }
}

function footer({ seeds, speed, ending, omitted }) {
  const reuse = (seed) => element("button", { title: "Use this seed", onclick: () => set("seed", seed) }, `seed ${seed}`);
  const remarks = [ending, omitted && "left out of the history"].filter(Boolean);
  return element(
    "footer",
    {},
    ...[...new Set(seeds)].map(reuse),
    ...speed.map((fact) => element("span", {}, fact)),
    ...remarks.map((remark) => element("em", {}, remark)),
  );
}

function view(turn) {
  const words = turn.question.split(/(`+[^`\n]*`*)/).map((text) => element("span", {}, text));
  const question = element("div", { className: "question" }, ...words);
  const [thought, reply] = ["thought", "reply"].map((className) =>
    element("div", { className, tabIndex: 0, role: "group", ariaLabel: className, ariaKeyShortcuts: "ArrowLeft ArrowRight" }),
  );
  const fold = element("details", { hidden: true }, element("summary", {}, "Thought"), thought);
  const node = element("article", { className: turn.omitted ? "omitted" : "" }, question, fold, reply);
  markCode(question);
  let drawn = 0;
  function update(finished) {
    for (const piece of turn.pieces.slice(drawn)) (piece.thought ? thought : reply).append(tokenSpan(piece));
    drawn = turn.pieces.length;
    [thought, reply].forEach(markCode);
    fold.hidden = !thought.hasChildNodes();
    fold.firstChild.textContent = finished || reply.hasChildNodes() ? "Thought" : "Thinking";
    if (finished) node.append(footer(turn));
    return finished;
  }
  return { node, update, finished: false };
}

// Follows the end of the log, unless the reader has scrolled away from it.
export function drawTurns(turns, writing) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  const nodes = turns.map((turn) => {
    if (!views.has(turn)) views.set(turn, view(turn));
    const shown = views.get(turn);
    shown.finished ||= shown.update(!writing || turn !== turns.at(-1));
    return shown.node;
  });
  const changed = nodes.at(-1) !== (list.lastChild ?? undefined);
  for (const node of [...list.children]) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, at) => list.children[at] === node || list.insertBefore(node, list.children[at] ?? null));
  byId("welcome").hidden = turns.length > 0;
  if (changed) inspect(null);
  if (atEnd || changed) log.scrollTop = log.scrollHeight;
  const tokens = turns.at(-1)?.pieces.flatMap((piece) => piece.tokens) ?? [];
  drawMu(tokens.map(({ mu }) => mu).filter(Number.isFinite));
}

// Laying out a long text is slow, so the slower it gets, the longer the pause before the next
// drawing, and the page stays responsive however fast tokens come.
export function throttled(draw) {
  let [timer, pause] = [null, 0];
  function run() {
    const started = performance.now();
    draw();
    [timer, pause] = [null, 20 + 8 * (performance.now() - started)];
  }
  return () => (timer ??= setTimeout(run, pause));
}
