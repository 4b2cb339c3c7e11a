// The rules of tree_tasks/rules.py, for perfect trees.
const STATUSES = ["open", "dead_end", "goal"];
const below = (count) => Math.floor(Math.random() * count);

function newTask(k, depth, pool) {
  const count = (k ** (depth + 1) - 1) / (k - 1), free = [...Array(pool).keys()];
  const names = Array.from({ length: count }, () => `n${free.splice(below(free.length), 1)}`);
  const parents = names.map((_, node) => (node ? Math.floor((node - 1) / k) : -1));
  return { k, depth, names, parents, goal: names.at(-1 - below(k ** depth)) };
}

class Game {
  constructor(task) {
    Object.assign(this, { task, children: childrenOf(task), path: [0], actions: [], outcome: null });
  }

  // What is seen at a turn, with the action that led there.
  turn(index) {
    const node = this.path[index], name = this.task.names[node];
    const status = this.children[node].length ? 0 : name === this.task.goal ? 2 : 1;
    return { action: this.actions[index - 1] ?? null, status, name: Number(name.slice(1)) };
  }

  step(action) {
    const node = this.path.at(-1), next = action ? this.children[node][action - 1] : this.task.parents[node];
    this.actions.push(action);
    this.outcome = next === -1 ? "up_at_root" : next === undefined ? "down_at_leaf"
      : action && this.path.includes(next) ? "repeated_move" : null;
    if (this.outcome) return;
    this.path.push(next);
    if (this.task.names[next] === this.task.goal) this.outcome = "goal";
  }

  // The transcript as `drawAttention` takes it, with a word for each token or each transition.
  words(transitions) {
    return this.path.flatMap((node, index) => {
      const { action, status, name } = this.turn(index), seen = [["status", STATUSES[status], node], ["name", `n${name}`, node]];
      const lead = action === null ? ["start", "[start]", -1] : ["move", calls[action], this.path[index - 1]];
      return transitions ? [["transition", [lead, ...seen].map((word) => word[1]).join(" "), node]] : [lead, ...seen];
    });
  }
}

// The model reading one game. A head in `off` gives what it gave at a decision of some other game: `donor(turn)` picks which.
class Reader {
  constructor(weights, game, off, donor) {
    Object.assign(this, { weights, game, off, donor, read: 0, decide: (weights.B ? paperModel : smallModel)(weights) });
  }

  // The logits and attention at the last decision. Turns that were read before are not computed again.
  latest() {
    for (; this.read < this.game.path.length - (this.game.outcome === "goal"); this.read++) {
      const switched = (layer, head) => this.off.some(([l, h]) => l === layer && h === head)
        ? this.weights.donors[layer][this.donor(this.read)][head] : undefined;
      this.decision = this.decide(this.game.turn(this.read), switched);
    }
    return this.decision;
  }

  // `draw` lies between 0 and 1.
  move(draw) {
    const chances = softmax(this.latest().logits), action = chances.findIndex((chance) => (draw -= chance) < 0);
    this.game.step(action < 0 ? chances.length - 1 : action);
  }
}
