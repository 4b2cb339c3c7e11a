// The rules of tree_tasks/game/episode.py for perfect trees, and how an agent plays by them.
const STATUSES = ["open", "dead_end", "goal"], FORGET = k + 1;
const randomBelow = (count) => Math.floor(Math.random() * count);

function newTask(depth, pool) {
  const count = (k ** (depth + 1) - 1) / (k - 1), free = [...Array(pool).keys()];
  const names = Array.from({ length: count }, () => `n${free.splice(randomBelow(free.length), 1)}`);
  const parents = names.map((_, node) => Math.floor((node - 1) / k));
  return { k, depth, names, parents, goal: names.at(-1 - randomBelow(k ** depth)) };
}

// A turn is what is seen at a node, and then the move made there. Without an agent, the game is the visitor's.
class Game {
  path = [];
  actions = [];
  contexts = []; // For each move, the turns that the player is shown. The last is the current one.

  constructor(task, agent, off) {
    Object.assign(this, { task, agent, off, children: childrenOf(task), decide: agent && modelOf(agent) });
    this.arrive(0, []);
  }

  // Returns the nodes that the actions lead to. Action 0 goes up, and action i to the i-th child.
  neighbours() {
    const node = this.path.at(-1);
    return [this.task.parents[node], ...this.children[node]];
  }

  arrive(node, held) {
    const name = this.task.names[node], status = name === this.task.goal ? 2 : Number(!this.children[node].length);
    this.path.push(node);
    this.contexts.push([...held, { node, status, name: Number(name.slice(1)) }]);
    if (status === 2) this.outcome = "goal";
    else if (held.length > (this.agent?.limit || Infinity)) this.outcome = "memory_full";
  }

  // Makes a move, and sets `outcome` if that ends the game.
  step(action) {
    const context = this.contexts.at(-1), next = this.neighbours()[action];
    Object.assign(context.at(-1), { action, next });
    this.actions.push(action);
    if (action === FORGET && context.length === 1) this.outcome = "no_such_action";
    else if (action === FORGET) this.arrive(this.path.at(-1), context.slice(0, -2));
    else if (next === -1) this.outcome = "up_at_root";
    else if (next === undefined) this.outcome = "down_at_leaf";
    else if (action && this.path.includes(next)) this.outcome = "repeated_move";
    else this.arrive(next, context);
  }

  // Has the agent play until the game has so many moves.
  // The heads of the role `off` give what they gave at a random probe where its fact was absent.
  playTo(count) {
    while (this.agent && !this.outcome && this.actions.length < count) {
      const context = this.contexts.at(-1), donors = this.agent.donors?.[this.off];
      const { logits, attention } = this.decide(context, donors?.[randomBelow(donors.length)]);
      const chances = softmax(logits);
      let draw = Math.random();
      Object.assign(context.at(-1), { logits, chances, attention });
      this.step(Math.max(0, chances.findIndex((chance) => (draw -= chance) < 0)));
    }
  }
}
