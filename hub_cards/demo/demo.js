// The playground: its state, how that is drawn, and what changes it.
const ENDINGS = {
  goal: "found the goal",
  repeated_move: "lost by repeating a move",
  down_at_leaf: "lost by going down at a dead end",
  up_at_root: "lost by going up from the root",
  memory_full: "lost by holding too many turns",
  no_such_action: "lost by forgetting with nothing left",
};
const DEPTHS = { watch: 2, deeper: 4, heads: 3, you: 2, forget: 3 }, SPEEDS = { deeper: 10, heads: 3 };
const TALLIED = 100, MILLISECONDS_A_MOVE = 700, MOVES_AT_ONCE = 8;
const switches = ["", ...Object.keys(roles).filter((role) => roles[role].length)];
const state = {
  chapter: "watch",
  agent: null,
  game: null,
  step: 0, // How many of the game's moves are shown.
  off: "", // The role that is switched off.
  head: -1, // Whose attention is shown.
  running: false,
  speed: 1,
  yours: "", // How the visitor did on this tree.
  tallies: {}, // By depth and switch, the count of each ending.
};
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const ending = (who, game) => `${who} ${ENDINGS[game.outcome]} after ${counted(game.actions.filter((action) => action < FORGET).length, "move")}.`;
const hasEnded = () => Boolean(state.game.outcome) && state.step === state.game.actions.length;
const tallyOf = (off) => (state.tallies[[state.game.task.depth, off]] ??= {});
const total = (tally) => sum(Object.values(tally));
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Returns a turn's status, name and move, as `heatOf` takes words.
function wordsOf({ node, status, name, action, next }) {
  return [["", STATUSES[status], node], ["", `n${name}`, node], ["", calls[action], action ? next : node, action > 0]];
}

// Draws the whole page from the state.
function draw() {
  const { game, step, head } = state;
  game.playTo(step + 1);
  const ended = hasEnded(), lost = ended && game.outcome !== "goal", context = game.contexts[step - lost];
  const shown = [state.chapter, game.agent ? "agent" : "person", game.agent?.donors && "analysed"];
  for (const part of document.querySelectorAll("[data-in]")) part.hidden = !shown.includes(part.dataset.in);
  const decision = game.contexts[step - ended].at(-1), isOff = roles[state.off]?.includes(heads[head]);
  const attention = (!isOff && decision.attention?.[head]) || [];
  drawTree(game.task, {
    path: game.path.slice(0, step - lost + 1),
    heat: heatOf(context.flatMap(wordsOf), attention),
    chances: ended ? [] : decision.chances?.slice(0, FORGET),
    mistakes: lost ? [[decision.node, decision.action]] : [],
    hidden: !game.agent && !ended,
    onNode: game.agent ? moveGoal : (node) => walk(game.neighbours().indexOf(node)),
    isTarget: (node) => (game.agent ? !game.children[node].length : game.neighbours().includes(node)),
  });
  drawContext(context, lost, attention);
  drawControls();
  const lookNote = ended && attention.length ? "This is where it looked before the last move." : "";
  byId("looking").textContent = isOff ? "This head is switched off." : lookNote;
  const seen = `“${STATUSES[decision.status]} n${decision.name}”.`, now = ended ? ending("The agent", game) : `The agent sees ${seen}`;
  const textContent = game.agent ? `${now} ${state.yours}` : state.yours || `You see ${seen}`;
  Object.assign(byId("status"), { textContent, className: lost ? "bad" : "", ariaLive: state.running ? "off" : "polite" });
}

// Draws the turns, with the chosen head's attention on their words. The current turn's call is shown only if it loses or forgets.
function drawContext(context, lost, attention) {
  drawHeld(context.length - 1, state.game.agent?.limit ?? 0);
  byId("rows").replaceChildren();
  context.forEach((turn, index) => {
    const isCurrent = turn === context.at(-1), forgets = turn.action === FORGET, hasMoved = lost || forgets || !isCurrent;
    const row = addText(byId("rows"), "tr", "", classesOf({ bad: isCurrent && lost, forgets }));
    wordsOf(turn).forEach(([, text], part) => addAttended(addText(row, "td", ""), part < 2 || hasMoved ? text : "", attention[3 * index + part]));
    if (state.game.agent) addText(row, "td", hasMoved ? turn.chances[turn.action].toFixed(2) : "");
  });
}

function drawControls() {
  const { game, step, running } = state, ended = hasEnded();
  const chosen = { chapters: state.chapter, switches: state.off, depths: game.task.depth, speeds: state.speed, heads: state.head };
  for (const [id, value] of Object.entries(chosen)) {
    for (const button of byId(id).querySelectorAll("button")) button.ariaPressed = button.value === String(value);
  }
  drawSlider(step, game.actions.length);
  const idleText = ended ? "↻ Replay" : "▶ Play", playText = running ? "❚❚ Pause" : idleText;
  if (byId("play").textContent !== playText) byId("play").textContent = playText;
  byId("back").ariaDisabled = !step; // A disabled button would lose the focus.
  byId("next").ariaDisabled = byId("moves").ariaDisabled = ended;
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

// Has the agent play to the end, a few moves at a time, so that no press has to wait.
async function playOut(game) {
  while (game.agent && !game.outcome) {
    await pause(0);
    game.playTo(game.actions.length + MOVES_AT_ONCE);
  }
}

// Begins a game on a task. It is the agent's, unless `byAgent` is false.
async function start(task, running = false, byAgent = true) {
  if (task !== state.game?.task) state.yours = "";
  state.game = new Game(task, byAgent && state.agent, state.off);
  goTo(0, running);
  await playOut(state.game);
  drawControls();
}

const playAgain = () => start(state.game.task, true);

function newTree(depth) {
  start(newTask(Math.min(depth, state.agent.deepest), state.agent.pool), false, state.chapter !== "you");
}

function moveGoal(node) {
  const { task } = state.game;
  start({ ...task, goal: task.names[node] });
}

function shiftGoal(by) {
  const { names, goal, depth } = state.game.task, leaves = [...names.keys()].slice(-(k ** depth));
  moveGoal(leaves.at((leaves.indexOf(names.indexOf(goal)) + by) % leaves.length));
}

// Shows the game after so many moves, with the context's end in view. It stops running at the game's end.
function goTo(step, running = false) {
  const { agent, outcome, actions } = state.game;
  step = agent ? Math.max(0, Math.min(step, actions.length)) : actions.length;
  update({ step, running: running && !(outcome && step === actions.length) });
  byId("log").scrollTop = byId("log").scrollHeight;
}

function playOrPause() {
  if (!state.game.agent) return;
  if (hasEnded()) playAgain();
  else goTo(state.step + !state.running, !state.running);
}

// Makes the visitor's move.
function walk(action) {
  const { game } = state;
  if (game.agent || game.outcome) return;
  game.step(action);
  if (game.outcome) state.yours = ending("You", game);
  goTo(state.step + 1);
}

function tick() {
  if (state.running) goTo(state.step + 1, true);
  setTimeout(tick, MILLISECONDS_A_MOVE / state.speed);
}

// While the switches are shown, a game is added to the shortest tally.
async function addToTally() {
  const [off] = switches.toSorted((a, b) => total(tallyOf(a)) - total(tallyOf(b))), tally = tallyOf(off);
  if (state.chapter === "heads" && total(tally) < TALLIED) {
    const game = new Game(newTask(state.game.task.depth, state.agent.pool), state.agent, off);
    await playOut(game);
    tally[game.outcome] = (tally[game.outcome] ?? 0) + 1;
    drawTallies();
  } else await pause(200);
  addToTally();
}

// A held letter, digit or Enter counts as one press.
addEventListener("keydown", (event) => {
  if (!event.repeat || !/^(\w|Enter)$/.test(event.key)) return;
  event.preventDefault();
  event.stopImmediatePropagation();
});
const keys = { p: playOrPause, ArrowLeft: () => goTo(state.step - 1), ArrowRight: () => goTo(state.step + 1) };
calls.slice(0, FORGET).forEach((call, action) => (addText(byId("moves"), "button", call).onclick = keys[action || "u"] = () => walk(action)));
const update = drawnFrom(state, draw, keys);
const headLabel = (head) => [head, ...switches.filter((role) => roles[role]?.includes(head))].join(" · ");
["None", ...heads.map(headLabel)].forEach((label, index) => (addText(byId("heads"), "button", label).value = index - 1));
// What each button, or each button of a group, does with its value.
const choices = {
  chapters: (chapter) => {
    history.replaceState(null, "", `#${chapter}`);
    Object.assign(state, { chapter, agent: agents.at(chapter === "forget" ? -1 : 0), off: "", head: -1, speed: SPEEDS[chapter] ?? 1 });
    newTree(DEPTHS[chapter]);
  },
  switches: (off) => {
    state.off = off;
    playAgain();
    byId("tree").scrollIntoView({ block: "nearest" });
  },
  depths: newTree,
  speeds: (speed) => update({ speed: Number(speed) }),
  heads: (head) => update({ head: Number(head) }),
  goals: (by) => shiftGoal(Number(by)),
  play: playOrPause,
  back: keys.ArrowLeft,
  next: keys.ArrowRight,
  new: () => newTree(state.game.task.depth),
  rival: playAgain,
};
for (const [id, choose] of Object.entries(choices)) byId(id).onclick = ({ target }) => target.matches("button") && choose(target.value);
byId("step").oninput = ({ target }) => goTo(Number(target.value));
choices.chapters([...byId("chapters").children].find(({ value }) => location.hash === `#${value}`)?.value ?? "watch");
tick();
addToTally();
