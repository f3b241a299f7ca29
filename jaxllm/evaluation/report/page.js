// The list of items. Only one page of them is drawn, and an item's outputs only once it is opened.

const PAGE = 20;
const byId = (id) => document.getElementById(id);
const { runs, metric, items } = JSON.parse(byId("data").textContent);

const known = (item) => item.means.filter((mean) => mean !== null);
const FILTERS = {
  "All items": () => true,
  "Runs differ": (item) => new Set(known(item).map((mean) => mean.toPrecision(12))).size > 1,
  ...(metric.share && {
    "Always wrong": (item) => known(item).every((mean) => mean === 0),
    "Sometimes wrong": (item) => known(item).some((mean) => mean < 1),
  }),
  "Cut off": (item) => item.samples.some((sample) => sample.cut),
};

// Children that are strings become text nodes: data and outputs are never parsed as HTML.
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function cell(mean, run) {
  const text = metric.share ? (100 * mean).toFixed(0) : mean?.toFixed(metric.decimals);
  const node = element("span", "mean", mean === null ? "\u2013" : text);
  node.title = runs[run];
  if (metric.share) node.style.setProperty("--share", mean ?? 0);
  return node;
}

function reply(sample, item, numbered) {
  const facts = [
    `seed ${sample.seed}`,
    numbered && `sample ${sample.sample}`,
    item.prompts.length > 1 && `prompt ${sample.prompt + 1}`,
    ...Object.entries(sample.scores).map(([name, score]) => `${name} ${+score.toPrecision(6)}`),
    sample.answer && sample.answer !== sample.output.trim() && `read as \u201c${sample.answer}\u201d`,
    sample.cut && "cut off",
  ];
  const grade = (metric.share && ["wrong", "right"][sample.scores[metric.name]]) || "";
  const note = element("small", "", facts.filter(Boolean).join(" \u00b7 "));
  const thought = sample.thought ? element("details", "thought", element("summary", "", "Thought"), element("pre", "", sample.thought)) : "";
  return element("div", `reply ${grade}`, thought, element("pre", "", sample.output), note);
}

function inside(item) {
  const fields = [...Object.entries(item.columns), ["(id)", item.id], ["(accepted)", item.expected.join("\n")]];
  const terms = fields.filter(([, text]) => text).flatMap(([name, text]) => [element("dt", "", name), element("dd", "", text)]);
  const prompts = item.prompts.flatMap((prompt, place) => [
    element("h3", "", item.prompts.length > 1 ? `Prompt ${place + 1}` : "Prompt"),
    element("pre", "prompt", prompt),
  ]);
  const outputs = runs.map((label, run) => {
    const samples = item.samples.filter((sample) => sample.run === run);
    const numbered = samples.some(({ sample }) => sample > 0);
    const box = element("div", "", element("h3", "", label));
    for (const sample of samples) box.append(reply(sample, item, numbered));
    return samples.length ? box : "";
  });
  return element("div", "inside", element("dl", "", ...terms), ...prompts, element("div", "outputs", ...outputs));
}

function row(item) {
  const title = element("span", "title", item.title);
  const node = element("details", "", element("summary", "", title, ...item.means.map(cell)));
  node.addEventListener("toggle", () => node.append(inside(item)), { once: true });
  return node;
}

function mentions(item, words) {
  item.text ??= [item.id, ...Object.values(item.columns), ...item.prompts, ...item.samples.map(({ output }) => output)]
    .join("\n")
    .toLowerCase();
  return item.text.includes(words);
}

let first = 0;

function draw(start = 0) {
  const words = byId("search").value.toLowerCase();
  const found = items.filter(FILTERS[byId("filter").value]).filter((item) => !words || mentions(item, words));
  const shown = found.slice((first = start), start + PAGE);
  const numbers = runs.map((_, run) => element("span", "mean", run + 1));
  byId("list").replaceChildren(element("div", "head", element("span", "title"), ...numbers), ...shown.map(row));
  byId("range").value = shown.length ? `${first + 1}\u2013${first + shown.length} of ${found.length}` : "none";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE >= found.length;
}

byId("filter").append(...Object.keys(FILTERS).map((name) => new Option(name)));
byId("search").oninput = byId("filter").oninput = () => draw();
byId("previous").onclick = () => draw(first - PAGE);
byId("next").onclick = () => draw(first + PAGE);
draw();
