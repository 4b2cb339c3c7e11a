// What the page and its workers share: the rules of tree_tasks/game/episode.py for perfect trees, and a few helpers.
const STATUSES = ["open", "dead_end", "goal"];
const randomBelow = (count) => Math.floor(Math.random() * count);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const hasRole = (head, role) => roles[role]?.some((other) => `${other}` === `${head}`);

function newTask(depth) {
  const count = (k ** (depth + 1) - 1) / (k - 1), free = [...Array(pool).keys()];
  const names = Array.from({ length: count }, () => `n${free.splice(randomBelow(free.length), 1)}`);
  const parents = names.map((_, node) => Math.floor((node - 1) / k));
  return { k, depth, names, parents, goal: names.at(-1 - randomBelow(k ** depth)) };
}

class Game {
  path = [0];
  actions = [];

  constructor(task) {
    this.task = task;
    this.children = childrenOf(task);
  }

  // Returns what is seen at a turn, with the action that led there.
  turn(index) {
    const node = this.path[index], name = this.task.names[node];
    const status = name === this.task.goal ? 2 : Number(!this.children[node].length);
    return { action: this.actions[index - 1], status, name: Number(name.slice(1)) };
  }

  // Makes a move, and sets `outcome` if that ends the game. Action 0 goes up, and action i to the i-th child.
  step(action) {
    const node = this.path.at(-1), next = action ? this.children[node][action - 1] : this.task.parents[node];
    this.actions.push(action);
    if (next === -1) this.outcome = "up_at_root";
    else if (next === undefined) this.outcome = "down_at_leaf";
    else if (action && this.path.includes(next)) this.outcome = "repeated_move";
    else this.path.push(next);
    if (this.task.names[next] === this.task.goal) this.outcome = "goal";
  }

  // Returns the words that `heatOf` takes: a move, a status and a name for each turn, or one word for the paper's model.
  words() {
    const word = (node, isEdge) => ["", "", node, isEdge];
    return this.path.flatMap((node, index) => {
      const isDown = this.actions[index - 1] > 0;
      return isPaper ? [word(node, isDown)] : [word(isDown ? node : this.path[index - 1], isDown), word(node), word(node)];
    });
  }
}
