export const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes: nothing on this page is ever parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const count = (number) => number.toLocaleString("en");
