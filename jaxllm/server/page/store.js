// What outlives a reload. Each tab keeps its own copy in session storage, so that two tabs never
// mix their conversations. A new tab starts from the copy in local storage, which is the latest.

import { warn } from "./notice.js";

// The version is in the name, so that one release never misreads or overwrites another's data.
const keyOf = (name) => `jaxllm:1:${location.pathname}:${name}`;
// Where there is no room for everything, the alternatives go first, and then the probabilities.
const DISPENSABLE = [null, "top", "tokens"];

// A shape is a type's name, a list with the shape of its items, or an object of shapes.
function fits(value, shape) {
  if (typeof shape === "string") return typeof value === shape && value !== null;
  if (Array.isArray(shape)) return Array.isArray(value) && value.every((item) => fits(item, shape[0]));
  return Object.entries(shape).every(([name, inner]) => fits(value?.[name], inner));
}

// A browser throws when its storage is full, and at any use if the user has blocked it.
function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

function write(area, name, value) {
  return DISPENSABLE.some((dropped) => {
    const text = JSON.stringify(value, (field, inner) => (field === dropped ? [] : inner));
    return attempt(() => window[area].setItem(keyOf(name), text)) !== null;
  });
}

export function load(name, shape, empty) {
  const text = attempt(() => sessionStorage.getItem(keyOf(name)) ?? localStorage.getItem(keyOf(name)));
  let value = text === null ? empty : attempt(() => JSON.parse(text));
  if (!fits(value, shape)) {
    attempt(() => localStorage.setItem(keyOf(`${name}:damaged`), text));
    warn(`The saved ${name} could not be read, and the page starts afresh.`);
    value = empty;
  }
  write("sessionStorage", name, value);
  return value;
}

export function save(name, value) {
  const kept = [write("sessionStorage", name, value), write("localStorage", name, value)];
  if (!kept.every(Boolean)) warn(`The browser's storage is full or blocked, so the ${name} may be lost with this page.`);
}
