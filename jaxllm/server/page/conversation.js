// The turns of each mode, with undo. A finished turn never changes, so versions share their turns.

import { load, save } from "./store.js";
import { TURN } from "./turn.js";

const MOST_UNDOS = 100;
const saved = load("conversation", { chat: [TURN], text: [TURN] }, { chat: [], text: [] });

class Conversation {
  undone = [];
  earlier = [];

  constructor(mode) {
    this.mode = mode;
    this.turns = saved[mode];
  }

  // Also takes the turns of a reply that is under way, which is no version yet.
  save(turns = this.turns) {
    save("conversation", Object.assign(saved, { [this.mode]: turns }));
  }

  #move(turns, stack) {
    stack.push(this.turns);
    this.turns = turns;
    this.save();
  }

  change(turns) {
    this.#move(turns, this.earlier);
    this.earlier = this.earlier.slice(-MOST_UNDOS);
    this.undone = [];
  }

  undo() {
    this.#move(this.earlier.pop(), this.undone);
  }

  redo() {
    this.#move(this.undone.pop(), this.earlier);
  }
}

export const conversations = { chat: new Conversation("chat"), text: new Conversation("text") };
