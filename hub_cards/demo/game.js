// The rules of tree_tasks/game/episode.py, for perfect trees.
const STATUSES = ["open", "dead_end", "goal"];
const below = (count) => Math.floor(Math.random() * count);

// The goal is any leaf but the node `notAt`.
function newTask(k, depth, pool, notAt) {
  const count = (k ** (depth + 1) - 1) / (k - 1), free = [...Array(pool).keys()];
  const names = Array.from({ length: count }, () => `n${free.splice(below(free.length), 1)}`);
  const parents = names.map((_, node) => (node ? Math.floor((node - 1) / k) : -1));
  const leaves = names.filter((_, node) => node >= count - k ** depth && node !== notAt);
  return { k, depth, names, parents, goal: leaves[below(leaves.length)] };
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

  // The transcript as `heatOf` takes it, with a word for each token or each transition.
  words(transitions) {
    return this.path.flatMap((node, index) => {
      const { action, status, name } = this.turn(index), seen = [["status", STATUSES[status], node], ["name", `n${name}`, node]];
      const lead = action === null ? ["start", "[start]", -1] : ["move", calls[action], action ? node : this.path[index - 1], action > 0];
      return transitions ? [["transition", [lead, ...seen].map((word) => word[1]).join(" "), node, action > 0]] : [lead, ...seen];
    });
  }
}

// The model reading one game. The heads of the role `off` give what they gave where its fact was absent: `donor(turn)` picks where.
class Reader {
  constructor(game, off, donor = () => below(weights.donors[off][0].length)) {
    Object.assign(this, { game, off, donor, decisions: [], decide: (weights.B ? paperModel : smallModel)(weights) });
  }

  // The logits and attention at the decision where the game stands. Earlier ones are kept as they were made.
  latest() {
    while (this.decisions.length < this.game.path.length - (this.game.outcome === "goal")) {
      const turn = this.decisions.length, donor = this.off && this.donor(turn);
      const switched = (layer, head) => roles[this.off]?.some(([l, h]) => l === layer && h === head)
        ? weights.donors[this.off][layer][donor][head] : undefined;
      this.decisions.push(this.decide(this.game.turn(turn), switched));
    }
    return this.decisions.at(-1);
  }

  // `draw` lies between 0 and 1.
  move(draw) {
    const chances = softmax(this.latest().logits), action = chances.findIndex((chance) => (draw -= chance) < 0);
    this.game.step(action < 0 ? chances.length - 1 : action);
  }
}
