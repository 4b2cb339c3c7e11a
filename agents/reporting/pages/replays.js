function drawContext({ turns, texts, marks, ending }, now) {
  const log = byId("log");
  log.replaceChildren();
  for (const { number, seen, call, notes, until } of Object.values(turns)) {
    if (number > now || until < now - 1) continue;
    const row = addText(log, "div", ""), words = addText(row, until < now ? "s" : "span", texts[seen]);
    row.dataset.step = number + 1;
    if (number === now) break;
    words.append(` → ${texts[call] ?? "no move"}`);
    for (const [turn, style, event] of marks) if (turn === number) addText(row, "strong", event, style);
    for (const note of notes) addText(row, "p", note, "note");
  }
  if (!turns[now].notes) addText(log, "strong", `Ended: ${ending}`);
  log.scrollTop = log.scrollHeight;
}

function draw(choice, stop) {
  const { task, turns, marks, stops, limit } = replays[choice], [now, held] = stops[stop];
  byId("query").textContent = task.query ? `Sought: ${task.query}` : "";
  byId("position").textContent = `step ${now.toLocaleString("en")} of ${stops.at(-1)[0].toLocaleString("en")}`;
  byId("marks").replaceChildren(new Option(`Marks: ${marks.length}`, now));
  for (const [turn, , event] of marks) byId("marks").add(new Option(`step ${turn + 1}: ${event}`, turn + 1, false, turn + 1 === now));
  drawHeld(held, limit);
  drawContext(replays[choice], now);
  const visited = task.firstVisits.filter(([, turn]) => turn < now).map(([node]) => node);
  const made = marks.filter(([turn, style]) => turn < now && style !== "warning");
  const mistakes = made.map(([turn, style]) => [turns[turn].node, turns[turn].action, style]);
  byId("outline").hidden = task.isDrawn;
  (task.isDrawn ? drawTree : drawOutline)(task, { path: [...visited, turns[now].node], mistakes });
}

if (replays.length) {
  const list = byId("episode"), firstMarked = Math.max(0, replays.findIndex(({ opening }) => opening));
  for (const { title } of replays) list.add(new Option(title));
  const go = replay(list, firstMarked, (choice) => replays[choice].stops.length - 1, draw, (_, choice) => replays[choice].opening);
  byId("marks").onchange = ({ target }) => go(replays[list.selectedIndex].stops.findIndex(([now]) => now === Number(target.value)));
}
