// A tree of any size as an outline with whole names. Only the ways to the agent and to the goal are open.
// The task may hold just a part of its tree: `places` has each node's place among its siblings, and `counts` its children.
const NEIGHBOURS = 2;

function drawOutline(task, { path, mistakes }) {
  const outline = byId("outline"), children = childrenOf(task), visited = new Set(path), current = path.at(-1);
  const lineage = (node) => (node < 0 ? [] : [...lineage(task.parents[node]), node]);
  const open = new Set([...lineage(current), ...lineage(task.goalNode)]), erred = new Set(mistakes.map(([node]) => node));
  outline.replaceChildren();

  function addRow(depth, text, className) {
    const row = addText(outline, "div", text, className);
    row.style.paddingLeft = `${0.4 + Math.min(depth, 8) + 0.15 * Math.max(depth - 8, 0)}em`;
    return row;
  }

  (function add(node, depth) {
    const kinds = { visited: visited.has(node) || lineage(current).includes(node), goal: node === task.goalNode, current: node === current };
    const isOpen = open.has(node) && node !== task.goalNode, sign = !task.counts[node] ? "·" : isOpen ? "▾" : "▸";
    const row = addRow(depth, `${sign} ${task.names[node]}`, Object.keys(kinds).filter((kind) => kinds[kind]).join(" "));
    for (const [isSo, word] of [[kinds.current, "here"], [kinds.goal, "goal"], [erred.has(node), "✕ mistake"]]) {
      if (isSo) addText(row, "strong", ` ${word}`, word.includes("✕") ? "bad" : "");
    }
    if (!isOpen) return;
    const last = path.findLast((other) => task.parents[other] === node);
    const anchors = children[node].filter((child) => open.has(child) || child === last).map((child) => task.places[child]);
    const isNear = (child) => task.counts[node] <= 8 || (anchors.length ? anchors : [NEIGHBOURS]).some((place) => Math.abs(task.places[child] - place) <= NEIGHBOURS);
    let next = 0;
    const fold = (place) => place > next && addRow(depth + 1, `… ${(place - next).toLocaleString("en")} more`, "folded");
    for (const child of children[node].filter(isNear)) {
      fold(task.places[child]);
      add(child, depth + 1);
      next = task.places[child] + 1;
    }
    fold(task.counts[node]);
  })(0, 0);

  outline.scrollTop = outline.querySelector(".current").offsetTop - outline.clientHeight / 2;
  byId("goal").textContent = `The goal is ${lineage(task.goalNode).map((node) => task.names[node]).join(" / ")}.`;
}
