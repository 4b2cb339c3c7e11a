// The playground: its state, how that is drawn, and what changes it.
const ENDINGS = {
  goal: "found the goal",
  repeated_move: "lost by repeating a move",
  down_at_leaf: "lost by going down at a dead end",
  up_at_root: "lost by going up from the root",
};
const DEPTHS = { watch: 2, deeper: deepest, heads: 3, you: 2 }, SPEEDS = { watch: 1, deeper: 10, heads: 3, you: 1 };
const TALLIED = 100, MILLISECONDS_A_MOVE = 700;
const { k } = weights, actions = [...Array(k + 1).keys()], switches = ["", ...Object.keys(roles).filter((role) => roles[role].length)];
const state = {
  chapter: "watch",
  game: null,
  reader: null, // There is none while a person plays.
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
const total = (tally) => Object.values(tally).reduce((a, b) => a + b, 0);

function draw() {
  const { game, reader, step } = state, { task } = game, ended = hasEnded(), lost = ended && game.outcome !== "goal";
  const shown = [reader && state.chapter === "you" ? "rival" : state.chapter, reader ? "agent" : "person"];
  for (const part of document.querySelectorAll("[data-in]")) part.hidden = !shown.includes(part.dataset.in);
  reader?.latest();
  const turn = step - lost, decision = reader?.decisions[turn], words = game.words(Boolean(weights.B));
  const attention = decision?.attention[state.head] ?? [];
  drawTree(task, {
    path: game.path.slice(0, turn + 1),
    heat: heatOf(words, attention),
    chances: decision && !ended ? softmax(decision.logits) : [],
    mistakes: lost ? [[game.path.at(-1), game.actions.at(-1)]] : [],
    hidden: !reader && !ended,
    onNode: reader ? moveGoal : walkTo,
  });
  drawTranscript(turn, lost, attention);
  drawControls();
  const { status, name } = game.turn(turn);
  const now = ended ? ending(reader ? "The agent" : "You", game) : `${reader ? "The agent sees" : "You see"} “${STATUSES[status]} n${name}”.`;
  Object.assign(byId("status"), { textContent: `${now} ${state.yours}`.trim(), className: lost ? "bad" : "", ariaLive: state.running ? "off" : "polite" });
}

// The small model's tokens are the start, and then a status, a name and a move for each turn. The paper's has one a turn.
function drawTranscript(last, lost, attention) {
  const { game, reader, step } = state;
  byId("rows").replaceChildren();
  for (let turn = 0; turn <= last; turn++) {
    const { status, name } = game.turn(turn), action = game.actions[turn], isLosing = lost && turn === last;
    const [onStatus, onName, onMove] = weights.B ? [attention[turn], attention[turn], attention[turn + 1]] : attention.slice(3 * turn + 1);
    const row = addText(byId("rows"), "tr", "", isLosing ? "bad" : "");
    const [, seen, call] = [turn < step ? turn + 1 : "", "", ""].map((text) => addText(row, "td", text));
    addAttended(seen, STATUSES[status], onStatus).after(" ");
    addAttended(seen, `n${name}`, onName);
    if (turn < step) addAttended(call, calls[action] + (isLosing ? " ✕ loses" : ""), onMove);
    if (reader) addText(row, "td", turn < step ? softmax(reader.decisions[turn].logits)[action].toFixed(2) : "");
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
  byId("play").textContent = running ? "❚❚ Pause" : ended ? "↻ Play again" : "▶ Play";
  byId("back").disabled = !step;
  byId("next").disabled = byId("moves").hidden = ended;
  byId("rival").hidden = !ended;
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

function start(task, changes = {}, byAgent = true) {
  const game = new Game(task), { off } = { ...state, ...changes };
  update({ game, reader: byAgent ? new Reader(game, off) : null, step: 0, running: false, ...changes });
}

// A person's goal is never where the last one was.
function newTree(depth, changes = {}) {
  const last = state.game?.task, isYours = (changes.chapter ?? state.chapter) === "you";
  const task = newTask(k, depth, weights.names, isYours ? last.names.indexOf(last.goal) : -1);
  start(task, { yours: "", ...changes }, !isYours);
}

function moveGoal(node) {
  const { task } = state.game;
  if (!state.game.children[node].length) start({ ...task, goal: task.names[node] }, { yours: "" });
}

function goTo(step, running = false) {
  const { game, reader } = state;
  if (!reader) return;
  if (step > game.actions.length && !game.outcome) reader.move(Math.random());
  step = Math.max(0, Math.min(step, game.actions.length));
  update({ step, running: running && !(game.outcome && step === game.actions.length) });
}

function playOrPause() {
  if (!state.reader) return;
  if (hasEnded()) start(state.game.task, { running: true });
  else goTo(state.step + !state.running, !state.running);
}

function walk(action) {
  if (state.reader || state.game.outcome) return;
  state.game.step(action);
  update({ step: state.game.actions.length });
}

function walkTo(node) {
  const { task, children, path } = state.game, action = [task.parents[path.at(-1)], ...children[path.at(-1)]].indexOf(node);
  if (action >= 0) walk(action);
}

// One clock moves the agent, and another adds a game to the shortest tally.
function tick() {
  if (state.running) goTo(state.step + 1, true);
  setTimeout(tick, MILLISECONDS_A_MOVE / state.speed);
}

function addToTally() {
  const [off] = switches.toSorted((a, b) => total(tallyOf(a)) - total(tallyOf(b))), tally = tallyOf(off);
  const isWanted = state.chapter === "heads" && total(tally) < TALLIED;
  if (isWanted) {
    const game = new Game(newTask(k, state.game.task.depth, weights.names)), reader = new Reader(game, off);
    while (!game.outcome) reader.move(Math.random());
    tally[game.outcome] = (tally[game.outcome] ?? 0) + 1;
    drawTallies();
  }
  setTimeout(addToTally, isWanted ? 5 : 200);
}

const keys = { p: playOrPause, u: () => walk(0), ArrowLeft: () => goTo(state.step - 1), ArrowRight: () => goTo(state.step + 1) };
for (const action of actions) {
  addText(byId("moves"), "button", calls[action]).onclick = () => walk(action);
  if (action) keys[action] = () => walk(action);
}
const update = drawnFrom(state, draw, keys);
const rolesOf = (head) => Object.keys(roles).filter((role) => roles[role].some((other) => `${other}` === `${head}`));
["None", ...heads.map((head) => [`L${head[0]}H${head[1]}`, ...rolesOf(head)].join(" · "))].forEach((label, index) => {
  addText(byId("heads"), "button", label).value = index - 1;
});
const choices = {
  chapters: (chapter) => newTree(Math.min(DEPTHS[chapter], deepest), { chapter, off: "", speed: SPEEDS[chapter] }),
  switches: (off) => start(state.game.task, { off, running: true }),
  depths: (depth) => newTree(Number(depth)),
  speeds: (speed) => update({ speed: Number(speed) }),
  heads: (head) => update({ head: Number(head) }),
};
for (const [id, choose] of Object.entries(choices)) {
  for (const button of byId(id).querySelectorAll("button")) button.onclick = () => choose(button.value);
}
byId("play").onclick = playOrPause;
byId("back").onclick = keys.ArrowLeft;
byId("next").onclick = keys.ArrowRight;
byId("step").oninput = (event) => goTo(Number(event.target.value));
byId("new").onclick = () => newTree(state.game.task.depth);
byId("rival").onclick = () => start(state.game.task, { yours: ending("You", state.game), running: true });
choices.chapters("watch");
tick();
addToTally();
