// Steps through `example`, with the attention of a head or a role on the transcript and the tree.
const { heads, task, calls, actions, chances = [] } = example;

function draw(choice, step) {
  const path = [0, ...example.nodes], ended = step === actions.length, decision = step - ended;
  const weights = example.attention[heads[choice]][decision], words = example.words[decision], log = byId("log");
  log.replaceChildren();
  weights.forEach((weight, index) => words[index] && addAttended(log, words[index][1], ended ? 0 : weight).after(" "));
  if (ended) addText(log, "span", calls.at(-1), example.outcome === "goal" ? "" : "bad");
  else log.lastElementChild.className = "now";
  log.scrollTop = log.scrollHeight;
  drawTree(task, {
    path: path.slice(0, step + 1),
    heat: heatOf(words, ended ? [] : weights),
    chances: chances[step]?.slice(0, task.k + 1),  // The one after those is of forget().
    mistakes: ended && example.outcome !== "goal" ? [[path[decision], actions[decision]]] : [],
  });
  byId("chances").textContent = ended ? `Ended: ${example.outcome.replaceAll("_", " ")}.`
    : `${chances.length ? "Blue figures are the model's probabilities. " : ""}The next move is ${calls[step]}.`;
}

for (const name of heads) addText(byId("head"), "option", name);
const first = Math.max(0, heads.findIndex((name) => name.includes("history")));
replay(byId("head"), first, () => actions.length, draw, (step) => step);
