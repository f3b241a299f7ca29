// The two lines above the composer.

import { byId, element } from "./dom.js";

function show(box, text, ...buttons) {
  const dismiss = element("button", { className: "dismiss", ariaLabel: "Dismiss" }, "\u00d7");
  dismiss.onclick = () => show(box, "");
  if (box.contains(document.activeElement)) byId("message").focus({ preventScroll: true });
  box.replaceChildren(...(text ? [element("p", {}, text), ...buttons, dismiss] : []));
}

// Why the last request failed, with a button for the way on, if there is one.
export function complain(text, remedy) {
  const buttons = remedy ? [element("button", { onclick: remedy.action }, remedy.label)] : [];
  show(byId("error"), text, ...buttons);
}

const warned = new Set();

// Trouble with the browser's storage, said once.
export function warn(text) {
  if (!warned.has(text)) show(byId("warning"), text);
  warned.add(text);
}
