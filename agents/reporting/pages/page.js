// Each page keeps one state, and draws everything from it, its controls included.
const byId = (id) => document.getElementById(id);

function addText(parent, tag, text, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function addAttended(parent, text, weight = 0) {
  const span = addText(parent, "span", text), shown = Number(weight.toFixed(3));
  span.title = `attention ${shown}`;
  if (shown) Object.assign(span.style, { background: `rgb(230 159 0 / calc(var(--glow) * ${shown}))`, color: "var(--ink)" });
  return span;
}

// Returns the function that changes the state. `keys` maps a key to what it does, unless a table or figure that scrolls has the focus.
function drawnFrom(state, draw, keys) {
  // A browser puts old values back into the controls after Back or a reload.
  for (const event of ["resize", "pageshow"]) addEventListener(event, () => setTimeout(draw));
  addEventListener("keydown", (event) => {
    const act = keys[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!act || event.ctrlKey || event.metaKey || event.altKey || event.target.matches(".scroll")) return;
    event.preventDefault();
    act();
  });
  return (changes) => {
    Object.assign(state, changes);
    draw();
  };
}

function drawSlider(step, last) {
  Object.assign(byId("step"), { max: last, value: step });
  byId("position").textContent = `move ${step} of ${last}`;
}

function drawHeld(count, limit) {
  byId("held").textContent = `Turns in the context: ${count}${limit ? ` of ${limit}` : ""}`;
  Object.assign(byId("meter"), { max: limit, value: count, hidden: !limit });
}

// A report's replay: a list to choose from, and steps back and forth. `draw(choice, step)` draws the rest.
// Returns the function that goes to a step.
function replay(list, choice, lastStep, draw, stepAfterChoosing) {
  const state = { choice, step: stepAfterChoosing(0, choice) };
  const go = (step) => update({ step: Math.max(0, Math.min(step, lastStep(state.choice))) });
  const back = () => go(state.step - 1), next = () => go(state.step + 1);
  const update = drawnFrom(state, () => {
    list.selectedIndex = state.choice;
    drawSlider(state.step, lastStep(state.choice));
    draw(state.choice, state.step);
  }, { ArrowLeft: back, ArrowRight: next });
  list.onchange = () => update({ choice: list.selectedIndex, step: stepAfterChoosing(state.step, list.selectedIndex) });
  byId("step").oninput = (event) => go(Number(event.target.value));
  byId("back").onclick = back;
  byId("next").onclick = next;
  update({});
  return go;
}
