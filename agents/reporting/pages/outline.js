// A tree of any size as an outline with whole names. Only the ways to the agent and to the goal are open.
// The task may hold just a part of its tree, so `counts` has each node's number of children.
function drawOutline(task, { path, mistakes }) {
  const outline = byId("outline"), children = childrenOf(task), current = path.at(-1);
  const lineage = (node) => (node < 0 ? [] : [...lineage(task.parents[node]), node]);
  const open = [...lineage(current), ...lineage(task.goalNode ?? 0)], visited = [...path, ...lineage(current)];
  outline.replaceChildren();

  function addRow(depth, text, className) {
    const row = addText(outline, "div", text, className);
    row.style.paddingLeft = `${0.4 + Math.min(depth, 8) + 0.15 * Math.max(depth - 8, 0)}em`;
    return row;
  }

  (function addNode(node, depth) {
    const isOpen = open.includes(node), count = task.counts[node];
    const kinds = { visited: visited.includes(node), goal: node === task.goalNode, current: node === current };
    const sign = isOpen ? "▾" : "▸";
    const row = addRow(depth, `${count ? sign : "·"} ${task.names[node]}`, classesOf(kinds));
    if (kinds.current) addText(row, "strong", " here");
    if (kinds.goal) addText(row, "strong", " goal");
    if (mistakes.some(([erred]) => erred === node)) addText(row, "strong", " ✕ mistake", "bad");
    if (!isOpen) return;
    const listed = children[node].filter((child) => count <= task.mostListed || open.includes(child));
    for (const child of listed) addNode(child, depth + 1);
    if (count > listed.length) addRow(depth + 1, `… ${(count - listed.length).toLocaleString("en")} more`, "folded");
  })(0, 0);

  outline.scrollTop = outline.querySelector(".current").offsetTop - outline.clientHeight / 2;
}
