// The playground's controls.
const ENDINGS = {
  goal: "found the goal",
  repeated_move: "lost by repeating a move",
  down_at_leaf: "lost by going down at a leaf",
  up_at_root: "lost by going up from the root",
};
const { k } = weights, actions = [...Array(k + 1).keys()], watching = () => byId("agent").checked;
let task, game, reader, timer, records;

function show() {
  for (const part of document.querySelectorAll("[data-for]")) part.hidden = !byId(part.dataset.for).checked;
  const words = game.words(Boolean(weights.B)), decision = watching() && reader.latest();
  const attention = decision ? decision.attention[byId("head").selectedIndex] : [];
  const heat = drawAttention(task, calls, words, words.map((_, index) => attention[index] ?? 0));
  drawTree(task, game.path, heat, !watching() && !game.outcome);
  if (decision) softmax(decision.logits).forEach((chance, action) => {
    const [text, meter] = byId("chances").children[action].children;
    text.textContent = `${calls[action]} ${chance.toFixed(2)}`;
    meter.value = chance;
  });
  const count = game.actions.length, moves = `${count} move${count === 1 ? "" : "s"}`, who = watching() ? "The agent" : "You";
  if (game.outcome) {
    records[who] = `${who} ${ENDINGS[game.outcome]} after ${moves}.`;
    pause();
  }
  const { status, name } = game.turn(game.path.length - 1), others = Object.keys(records).filter((other) => other !== who);
  const now = game.outcome ? records[who] : `${who} ${watching() ? "sees" : "see"} “${STATUSES[status]} n${name}” after ${moves}.`;
  byId("status").textContent = [now, ...others.map((other) => records[other])].join(" ");
}

function pause() {
  timer = clearInterval(timer);
  byId("run").textContent = "Run";
  byId("status").ariaLive = "polite";
}

function reread() {
  const off = Object.keys(roles).flatMap((role) => (byId(role).checked ? roles[role] : []));
  reader = new Reader(weights, game, off, () => below(weights.donors[0].length));
  show();
}

function restart() {
  pause();
  game = new Game(task);
  reread();
}

function setGoal(leaf) {
  const leaves = task.names.slice(-(k ** task.depth));
  Object.assign(byId("goal"), { max: leaves.length - 1, value: leaf });
  task.goal = leaves[leaf];
  records = {};
  restart();
}

const randomGoal = () => setGoal(below(k ** task.depth));

function newTree() {
  task = newTask(k, Number(byId("depth").value), weights.names);
  randomGoal();
}

function step() {
  if (game.outcome) return restart();
  reader.move(Math.random());
  show();
}

function run() {
  if (timer) return pause();
  if (game.outcome) restart();
  timer = setInterval(step, 600 / task.depth ** 1.5);
  byId("run").textContent = "Pause";
  byId("status").ariaLive = "off";
}

function move(action) {
  if (!game.outcome) game.step(action);
  show();
}

for (let depth = 1; depth <= deepest; depth++) addText(byId("depth"), "option", depth).selected = depth <= 3;
const roleOf = (head) => Object.keys(roles).filter((role) => roles[role].some((other) => `${other}` === `${head}`));
for (const head of heads) addText(byId("head"), "option", [`L${head[0]}H${head[1]}`, ...roleOf(head)].join(" · "));
byId("head").selectedIndex = Math.max(0, heads.findIndex((head) => roleOf(head).includes("history")));
for (const action of actions) {
  addText(byId("moves"), "button", calls[action]).onclick = () => move(action);
  const bar = addText(byId("chances"), "div", "");
  addText(bar, "span", "");
  addText(bar, "meter", "").ariaLabel = calls[action];
}
for (const [id, handler] of Object.entries({ new: newTree, shuffle: randomGoal, again: restart, run, next: () => (pause(), step()) })) byId(id).onclick = handler;
for (const [id, handler] of Object.entries({ depth: newTree, agent: restart, you: restart, head: show, history: reread, failure: reread })) byId(id).onchange = handler;
byId("goal").oninput = () => setGoal(Number(byId("goal").value));
byId("tree").onclick = (event) => { // The nearest leaf, since they are small on a phone.
  const box = byId("tree").getBoundingClientRect(), leaves = [...byId("tree").querySelectorAll("[data-x]")].slice(-(k ** task.depth));
  const distances = leaves.map((leaf) => Math.abs(leaf.dataset.x - (event.clientX - box.left)));
  if (watching() && event.clientY > box.bottom - 64) setGoal(distances.indexOf(Math.min(...distances)));
};
document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  if (watching()) byId({ r: "run", s: "next" }[key])?.click();
  else if (key === "u" || (key >= 1 && key <= k)) move(key === "u" ? 0 : Number(key));
};
window.onresize = show;
newTree();
