// Whether the server is there, what it serves, and its key.

import * as api from "./api.js";
import { drawCells } from "./cells.js";
import { byId, count } from "./dom.js";
import { adopt } from "./settings.js";

const ADVICE = {
  loading: "The model is loading.",
  offline: "The server cannot be reached. The page keeps trying, and nothing here is lost.",
};

export const server = { state: "connecting", model: "", context: Infinity, cap: Infinity, keep: 0 };
let onChange = null;
// A hidden page asks nothing, so it would miss a restart with another model.
let wasHidden = false;

async function meet() {
  const props = await api.get("props");
  const { n_ctx, params } = props.default_generation_settings;
  const cap = params.n_predict < 0 ? Infinity : params.n_predict;
  Object.assign(server, { model: props.model_path, context: n_ctx, cap, keep: params.n_keep });
  byId("model").textContent = `${props.model_alias} \u00b7 context ${count(n_ctx)}`;
  adopt(props);
}

async function check() {
  let state = "ready";
  const returned = wasHidden && !document.hidden;
  wasHidden = document.hidden;
  try {
    if (server.state !== "ready" || returned) await meet();
    if (!document.hidden) drawCells(await api.get("cells"));
  } catch (error) {
    state = { 401: "locked", 503: "loading" }[error.status] ?? "offline";
  }
  if (state === server.state) return returned && onChange(false);
  server.state = state;
  Object.assign(byId("status"), { textContent: state, className: state });
  byId("advice").textContent = ADVICE[state] ?? "";
  byId("unlock").hidden = state !== "locked";
  byId("composer").hidden = state === "locked";
  if (state === "locked") byId("key").focus();
  onChange(true);
}

export async function watch(listener, pause) {
  onChange = listener;
  for (;;) {
    await check();
    await new Promise((resume) => setTimeout(resume, pause()));
  }
}

byId("key").oninput = () => (byId("advice").textContent = "");
byId("unlock").onsubmit = async (event) => {
  event.preventDefault();
  api.useKey(byId("key").value);
  await check();
  if (server.state === "locked") {
    byId("advice").textContent = "The server refused that key.";
    byId("key").select();
  } else {
    byId("key").value = "";
    byId("message").focus();
  }
};
