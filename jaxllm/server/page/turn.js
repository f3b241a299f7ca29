// A turn is a question and its reply, as plain data. The reply is a list of pieces: a piece is
// some text, and the tokens that wrote it. Mostly that is one token, but a character can take more.

const CHOICE = { id: "number", name: "string", logprob: "number" };
const PIECE = { text: "string", thought: "boolean", tokens: [{ ...CHOICE, top: [CHOICE] }] };
export const TURN = {
  question: "string",
  pieces: [PIECE],
  seeds: ["number"], // one for each time that the reply was begun or continued
  model: "string",
  speed: ["string"],
  ending: "string",
  omitted: "boolean", // from the history, to make room
};

export const newTurn = (question, model) => ({
  question, pieces: [], seeds: [], model, speed: [], ending: "", omitted: false,
});

export const textOf = (turn, thought = false) =>
  turn.pieces.filter((piece) => piece.thought === thought).map((piece) => piece.text).join("");

function choice({ id, token, bytes, logprob }) {
  const name = token.includes("\ufffd")
    ? bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("")
    : token.replaceAll(" ", "\u00b7").replaceAll("\n", "\\n").replaceAll("\t", "\\t");
  return { id, name, logprob };
}

function endsInsideCharacter(bytes) {
  const decoder = new TextDecoder();
  decoder.decode(Uint8Array.from(bytes), { stream: true });
  return decoder.decode() !== "";
}

// Gathers a stream's events into `pieces`.
export function gatherer(pieces) {
  let [piece, bytes] = [{ text: "", thought: false, tokens: [] }, []];
  function close() {
    const partial = endsInsideCharacter(bytes);
    if (piece.text) pieces.push(partial ? { ...piece, partial } : piece);
    [piece, bytes] = [{ text: "", thought: false, tokens: [] }, []];
  }
  function write(text, thought) {
    if (piece.text && piece.thought !== thought) close();
    Object.assign(piece, { text: piece.text + text, thought });
  }
  function add({ thought, text, tokens }) {
    for (const token of tokens ?? []) {
      piece.tokens.push({ ...choice(token), mu: token.mu, top: token.top_logprobs.map(choice) });
      bytes.push(...token.bytes);
    }
    if (thought) write(thought, true);
    if (text) write(text, false);
    if (piece.text && !endsInsideCharacter(bytes)) close();
  }
  return { add, close };
}

// A copy of a turn to write more into. Half a character at its end is written anew.
export const reopened = (turn) => ({
  ...turn, pieces: turn.pieces.slice(0, turn.pieces.at(-1)?.partial ? -1 : undefined),
});

// A reply goes back as the tokens that were drawn, since its text might be tokenized otherwise.
// The ids mean nothing to another model, though.
export function rawPrompt(turn, model) {
  const known = turn.model === model && turn.pieces.length && turn.pieces.every(({ tokens }) => tokens.length);
  if (!known) return turn.question + textOf(turn);
  return [turn.question, ...turn.pieces.flatMap(({ tokens }) => tokens.map(({ id }) => id))];
}

export function chatMessages(system, turns) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of turns.filter(({ omitted }) => !omitted)) {
    const reply = { role: "assistant", content: textOf(turn), reasoning_content: textOf(turn, true) || undefined };
    messages.push({ role: "user", content: turn.question });
    if (turn.pieces.length || turn !== turns.at(-1)) messages.push(reply);
  }
  return messages;
}
