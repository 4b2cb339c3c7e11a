// A tree of any size as an outline with whole names. Only the ways to the agent and to the goal are open.
// The task may hold just a part of its tree, so `counts` has each node's number of children.
function drawOutline(task, { path, mistakes }) {
  const outline = byId("outline"), children = childrenOf(task), current = path.at(-1);
  const lineage = (node) => (node < 0 ? [] : [...lineage(task.parents[node]), node]);
  const open = [...lineage(current), ...lineage(task.goalNode ?? 0)];
  outline.replaceChildren();

  (function addNode(list, node) {
    const count = task.counts[node];
    const kinds = { visited: path.includes(node), goal: node === task.goalNode, current: node === current, inner: count };
    const row = addText(list, "div", task.names[node], classesOf(kinds));
    for (const style of new Set(mistakes.flatMap(([at, , style]) => (at === node ? style : [])))) addText(row, "strong", style, style);
    if (!open.includes(node)) return;
    const below = addText(list, "section", ""), listed = children[node].filter((child) => count <= task.mostListed || open.includes(child));
    for (const child of listed) addNode(below, child);
    if (count > listed.length) addText(below, "i", `… ${count - listed.length} more`);
  })(outline, 0);

  outline.scrollTop = outline.querySelector(".current").offsetTop - outline.clientHeight / 2;
}
