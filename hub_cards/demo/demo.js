// The playground: its state, how that is drawn, and what changes it.
const ENDINGS = {
  goal: "found the goal",
  repeated_move: "lost by repeating a move",
  down_at_leaf: "lost by going down at a dead end",
  up_at_root: "lost by going up from the root",
};
const DEPTHS = { watch: 2, deeper: deepest, heads: 3, you: 2 }, SPEEDS = { deeper: 10, heads: 3 };
const TALLIED = 100, MILLISECONDS_A_MOVE = 700;
const switches = ["", ...Object.keys(roles).filter((role) => roles[role].length)];
const state = {
  chapter: "watch",
  game: null, // The agent's is whole as soon as it has been played, and is then only shown.
  byAgent: true,
  decisions: [], // For each of the agent's moves, its chances and its heads' attention.
  step: 0, // How many of the game's moves are shown.
  off: "", // The role that is switched off.
  head: -1, // Whose attention is shown.
  running: false,
  speed: 1,
  yours: "", // How the person did on this tree.
  tallies: {}, // By depth and switch, the count of each ending.
};
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const ending = (who, game) => `${who} ${ENDINGS[game.outcome]} after ${counted(game.actions.length, "move")}.`;
const hasEnded = () => Boolean(state.game.outcome) && state.step === state.game.actions.length;
const tallyOf = (off) => (state.tallies[[state.game.task.depth, off]] ??= {});
const total = (tally) => sum(Object.values(tally));

// Returns a function that has a worker play a game. Only the newest of its promises is ever kept.
function newPlayer() {
  const worker = new Worker(URL.createObjectURL(new Blob([byId("worker").textContent], { type: "text/javascript" })));
  let number = 0;
  return (order) => new Promise((resolve) => {
    worker.onmessage = ({ data }) => data.number === number && resolve(data.played);
    worker.postMessage({ number: ++number, ...order });
  });
}

// Draws the whole page from the state.
function draw() {
  const { game, byAgent, step } = state, { task } = game, ended = hasEnded(), lost = ended && game.outcome !== "goal";
  const focused = document.activeElement, shown = [byAgent && state.chapter === "you" ? "rival" : state.chapter, byAgent ? "agent" : "person"];
  for (const part of document.querySelectorAll("[data-in]")) part.hidden = !shown.includes(part.dataset.in);
  const turn = step - lost, decision = state.decisions[step - ended];
  const isOff = hasRole(heads[state.head], state.off), attention = (!isOff && decision?.attention[state.head]) || [];
  drawTree(task, {
    path: game.path.slice(0, turn + 1),
    heat: heatOf(game.words(), attention),
    chances: decision && !ended ? decision.chances : [],
    mistakes: lost ? [[game.path.at(-1), game.actions.at(-1)]] : [],
    hidden: !byAgent && !ended,
    onNode: byAgent ? moveGoal : walkTo,
    isTarget: (node) => !byAgent || !game.children[node].length,
  });
  drawTranscript(turn, lost, attention);
  drawControls();
  const lookNote = ended && state.head >= 0 ? "This is where it looked before the last move." : "";
  byId("looking").textContent = isOff ? "This head is switched off, so where it looks has no effect." : lookNote;
  const { status, name } = game.turn(turn);
  const now = ended ? ending(byAgent ? "The agent" : "You", game) : `${byAgent ? "The agent sees" : "You see"} “${STATUSES[status]} n${name}”.`;
  Object.assign(byId("status"), { textContent: `${now} ${state.yours}`.trim(), className: lost ? "bad" : "", ariaLive: state.running ? "off" : "polite" });
  // If the control with the focus was just hidden, the first one in its place gets it.
  if (focused?.closest("[hidden]")) document.querySelector(":is(#play, #moves button, #rival):not([hidden], [hidden] *)").focus({ preventScroll: true });
}

// Draws the turns up to `last`, with the chosen head's attention on their words.
// The small model's tokens are the start, and then a status, a name and a move for each turn. The paper's has one a turn.
function drawTranscript(last, lost, attention) {
  const { game, byAgent, step } = state;
  byId("rows").replaceChildren();
  for (let turn = 0; turn <= last; turn++) {
    const { status, name } = game.turn(turn), action = game.actions[turn], isLosing = lost && turn === last;
    const [onStatus, onName, onMove] = isPaper ? [attention[turn], attention[turn], attention[turn + 1]] : attention.slice(3 * turn + 1, 3 * turn + 4);
    const row = addText(byId("rows"), "tr", "", isLosing ? "bad" : "");
    const [, seen, call] = [turn < step ? turn + 1 : "", "", ""].map((text) => addText(row, "td", text));
    addAttended(seen, STATUSES[status], onStatus).after(" ");
    addAttended(seen, `n${name}`, onName);
    if (turn < step) addAttended(call, calls[action] + (isLosing ? " ✕" : ""), onMove);
    if (byAgent) addText(row, "td", turn < step ? state.decisions[turn].chances[action].toFixed(2) : "");
  }
  byId("log").scrollTop = byId("log").scrollHeight;
}

function drawControls() {
  const { game, step, running } = state, ended = hasEnded();
  const chosen = { chapters: state.chapter, switches: state.off, depths: game.task.depth, speeds: state.speed, heads: state.head };
  for (const [id, value] of Object.entries(chosen)) {
    for (const button of byId(id).querySelectorAll("button")) button.ariaPressed = button.value === String(value);
  }
  drawSlider(step, game.actions.length);
  const idleText = ended ? "↻ Play again" : "▶ Play", playText = running ? "❚❚ Pause" : idleText;
  if (byId("play").textContent !== playText) byId("play").textContent = playText;
  byId("back").ariaDisabled = !step; // A disabled button would lose the focus.
  byId("next").ariaDisabled = byId("moves").hidden = ended;
  byId("rival").hidden = !ended;
  byId("depth").textContent = game.task.depth;
  drawTallies();
}

function drawTallies() {
  for (const off of switches) {
    const button = byId("switches").querySelector(`[value="${off}"]`), bar = button.querySelector(".tally"), tally = tallyOf(off);
    const outcomes = Object.keys(ENDINGS).filter((outcome) => tally[outcome]);
    bar.replaceChildren();
    for (const outcome of outcomes) addText(bar, "span", "", outcome).style.width = `${(100 * tally[outcome]) / TALLIED}%`;
    const lines = outcomes.map((outcome) => `${tally[outcome]} ${ENDINGS[outcome]}`);
    button.querySelector(".note").textContent = [`Of ${counted(total(tally), "game")}:`, ...lines].join("\n");
  }
}

// Begins a game on a task, which a worker plays to its end unless it is the person's.
async function start(task, changes = {}, byAgent = true) {
  const game = new Game(task);
  update({ game, byAgent, decisions: [], step: 0, running: false, ...changes });
  if (!byAgent) return;
  const { actions, decisions } = await playShown({ task, off: state.off });
  for (const action of actions) game.step(action);
  if (state.game === game) update({ decisions });
}

function newTree(depth, changes = {}) {
  start(newTask(depth), { yours: "", ...changes }, (changes.chapter ?? state.chapter) !== "you");
}

function moveGoal(node) {
  const { task } = state.game;
  start({ ...task, goal: task.names[node] }, { yours: "" });
}

function shiftGoal(by) {
  const { names, goal, depth } = state.game.task, leaves = [...names.keys()].slice(-(k ** depth));
  moveGoal(leaves.at((leaves.indexOf(names.indexOf(goal)) + by) % leaves.length));
}

// Shows the agent's game after so many moves. It stops running at the end.
function goTo(step, running = false) {
  const { game, byAgent } = state;
  if (!byAgent) return;
  step = Math.max(0, Math.min(step, game.actions.length));
  update({ step, running: running && !(game.outcome && step === game.actions.length) });
}

function playOrPause() {
  if (!state.byAgent) return;
  if (hasEnded()) start(state.game.task, { running: true });
  else goTo(state.step + !state.running, !state.running);
}

// Makes the person's move.
function walk(action) {
  if (state.byAgent || state.game.outcome) return;
  state.game.step(action);
  update({ step: state.game.actions.length });
}

function walkTo(node) {
  const { task, children, path } = state.game, action = [task.parents[path.at(-1)], ...children[path.at(-1)]].indexOf(node);
  if (action >= 0) walk(action);
}

function tick() {
  if (state.running) goTo(state.step + 1, true);
  setTimeout(tick, MILLISECONDS_A_MOVE / state.speed);
}

// While the switches are shown, a game is added to the shortest tally.
async function addToTally() {
  const [off] = switches.toSorted((a, b) => total(tallyOf(a)) - total(tallyOf(b))), tally = tallyOf(off);
  const isWanted = state.chapter === "heads" && total(tally) < TALLIED;
  if (isWanted) {
    const outcome = await playTallied({ task: newTask(state.game.task.depth), off, outcomeOnly: true });
    tally[outcome] = (tally[outcome] ?? 0) + 1;
    drawTallies();
  }
  setTimeout(addToTally, isWanted ? 0 : 200);
}

const playShown = newPlayer(), playTallied = newPlayer();
const keys = { p: playOrPause, ArrowLeft: () => goTo(state.step - 1), ArrowRight: () => goTo(state.step + 1) };
calls.forEach((call, action) => {
  addText(byId("moves"), "button", call).onclick = (event) => event.detail < 2 && walk(action);
  keys[action || "u"] = () => walk(action);
});
const update = drawnFrom(state, draw, keys);
const headLabel = (head) => [`L${head[0]}H${head[1]}`, ...switches.filter((role) => hasRole(head, role))].join(" · ");
["None", ...heads.map(headLabel)].forEach((label, index) => (addText(byId("heads"), "button", label).value = index - 1));
// What each button, or each button of a group, does with its value.
const choices = {
  chapters: (chapter) => {
    history.replaceState(null, "", `#${chapter}`);
    newTree(Math.min(DEPTHS[chapter], deepest), { chapter, off: "", speed: SPEEDS[chapter] ?? 1 });
  },
  switches: (off) => {
    start(state.game.task, { off, running: true });
    byId("tree").scrollIntoView({ block: "nearest" });
  },
  depths: (depth) => newTree(Number(depth)),
  speeds: (speed) => update({ speed: Number(speed) }),
  heads: (head) => update({ head: Number(head) }),
  goals: (by) => shiftGoal(Number(by)),
  play: playOrPause,
  back: keys.ArrowLeft,
  next: keys.ArrowRight,
  new: () => newTree(state.game.task.depth),
  rival: () => start(state.game.task, { yours: ending("You", state.game), running: true }),
};
for (const [id, choose] of Object.entries(choices)) byId(id).onclick = ({ target }) => target.matches("button") && choose(target.value);
byId("step").oninput = ({ target }) => goTo(Number(target.value));
choices.chapters(Object.keys(DEPTHS).find((chapter) => location.hash === `#${chapter}`) ?? "watch");
tick();
addToTally();
