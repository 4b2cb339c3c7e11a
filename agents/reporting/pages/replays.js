// A replay has only some of its game's turns. It can stop at `stops`, each a step and the number of turns held there.
function draw(choice, stop) {
  const { task, turns, marks, stops, limit, ending } = replays[choice], [now, held] = stops[stop], [last] = stops.at(-1);
  const list = byId("marks"), log = byId("log");
  log.replaceChildren();
  drawContext(log, replays[choice], now);
  if (now === last) addText(log, "strong", ending);
  log.scrollTop = log.scrollHeight;
  drawHeld(held, limit);
  byId("query").textContent = task.query && `Sought: ${task.query}`;
  byId("position").textContent = `step ${now.toLocaleString("en")} of ${last.toLocaleString("en")}`;
  list.replaceChildren(new Option(`Marks: ${marks.length}`, now));
  for (const [turn, , event] of marks) list.add(new Option(`step ${turn + 1}: ${event}`, turn + 1, false, turn + 1 === now));
  list.onchange = () => go(stops.findIndex(([step]) => step === Number(list.value)));

  const visited = task.firstVisits.filter(([, turn]) => turn < now).map(([node]) => node);
  const made = marks.filter(([turn, style]) => turn < now && style !== "warning");
  const mistakes = made.map(([turn, style]) => [turns[turn].node, turns[turn].action, style]);
  byId("outline").hidden = task.isDrawn;
  (task.isDrawn ? drawTree : drawOutline)(task, { path: [...visited, turns[now].node], mistakes });
}

function drawContext(log, { turns, texts, marks }, now) {
  for (const { number, seen, call, notes, until } of Object.values(turns)) {
    if (until < now - 1) continue;
    const row = addText(log, "div", ""), words = addText(row, until < now ? "s" : "span", texts[seen]);
    row.dataset.step = number + 1;
    if (number === now) break;
    words.append(` → ${texts[call] ?? "no move"}`);
    for (const [turn, style, event] of marks) if (turn === number) addText(row, "strong", event, style);
    for (const note of notes) addText(row, "p", note, "note");
  }
}

for (const { title } of replays) addText(byId("episode"), "option", title);
const firstLost = Math.max(0, replays.findIndex(({ opening }) => opening));
const go = replays.length && replay(byId("episode"), firstLost, (choice) => replays[choice].stops.length - 1, draw, (_, choice) => replays[choice].opening);
