// The rules of tree_tasks/game/episode.py, for perfect trees.
const STATUSES = ["open", "dead_end", "goal"];
const below = (count) => Math.floor(Math.random() * count);

function newTask(k, depth, pool) {
  const count = (k ** (depth + 1) - 1) / (k - 1), free = [...Array(pool).keys()];
  const names = Array.from({ length: count }, () => `n${free.splice(below(free.length), 1)}`);
  const parents = names.map((_, node) => (node ? Math.floor((node - 1) / k) : -1));
  const leaves = names.filter((_, node) => node >= count - k ** depth );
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
