// The drawing of a small tree with short names, which all pages share. It always fits its frame.
"use strict";
const FAINTEST = 0.004, LEVEL = 60, TOP = 36, MARGIN = 12, WIDEST = 150, REACH = 28;
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: "11px ui-monospace, monospace" });

function childrenOf(task) {
  const children = task.names.map(() => []);
  task.parents.forEach((parent, node) => node && children[parent].push(node));
  return children;
}

// Leaves are evenly spaced, and a node stands above the middle of its children.
// With `inColumns`, all children stand below those of the root, so only one family a level can be drawn.
function layOut(children, width, inColumns) {
  const leafCount = (inColumns ? children[0] : children.filter((list) => !list.length)).length, x = [], y = [];
  const gap = Math.min(WIDEST, (width - 2 * MARGIN) / leafCount), left = (width - gap * leafCount) / 2;
  let leaves = 0;
  (function place(node, depth) {
    const own = children[node];
    own.forEach((child) => place(child, depth + 1));
    x[node] = own.length ? (x[own[0]] + x[own.at(-1)]) / 2 : left + gap * (leaves++ + 0.5);
    y[node] = TOP + LEVEL * depth;
  })(0, 0);
  if (inColumns) x.forEach((_, node) => (x[node] = node ? left + gap * (((node - 1) % leafCount) + 0.5) : width / 2));
  return { x, y, gap, height: Math.max(...y) + 56 };
}

const classesOf = (kinds) => Object.keys(kinds).filter((kind) => kinds[kind]).join(" ");

function addShape(parent, tag, attributes) {
  const element = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Keeps texts and marks from covering each other. A text goes to the first free one of its heights, or is left out.
class Lettering {
  taken = [];

  constructor(width) {
    this.width = width;
  }

  reserve(centre, half, y) {
    this.taken.push({ centre, half, y });
  }

  write(parent, text, x, heights, className = "") {
    const half = ruler.measureText(text).width / 2 + 3, centre = Math.max(half, Math.min(this.width - half, x));
    const isFree = (y) => !this.taken.some((box) => Math.abs(box.y - y) < 13 && Math.abs(box.centre - centre) < box.half + half);
    const y = heights.find(isFree);
    if (y === undefined) return;
    this.reserve(centre, half, y);
    addShape(parent, "text", { x: centre, y, class: className }).textContent = text;
  }
}

// Which child to take at each level, counted from 1.
function wayTo(task, node) {
  const parent = task.parents[node];
  return node ? [...wayTo(task, parent), node - task.parents.indexOf(parent) + 1] : [];
}

// path: the nodes stood on so far. heat: a weight from 0 to 1 for nodes, and for the edges above them.
// chances: the probability of each action where the agent stands. mistakes: [node, action, class] for each move to mark.
// hidden: of a perfect tree, draw only the way from the root and its children, far enough apart for a finger.
// onNode: called with the node nearest to a click, if `isTarget` takes it.
function drawTree(task, { path, heat = { nodes: {}, edges: {} }, chances = [], mistakes = [], hidden = false, onNode, isTarget }) {
  const svg = document.getElementById("tree"), width = svg.parentNode.clientWidth, children = childrenOf(task);
  const { x, y, gap, height } = layOut(children, width, hidden), lettering = new Lettering(width);
  const visited = new Set(path), current = path.at(-1), goal = hidden ? -1 : task.names.indexOf(task.goal);
  const radiusOf = (node) => Math.min(10, Math.max(gap / 2.7, node === goal || node === current ? 6 : children[node].length ? 3.5 : 1.5));
  const goalText = hidden ? "The goal is hidden." : goal < 0 ? "There is no goal." : `The goal is ${task.goal}, at child ${wayTo(task, goal).join(", then ")}.`;
  svg.replaceChildren();
  svg.setAttribute("width", width);
  svg.setAttribute("height", height);
  svg.setAttribute("aria-label", `A tree of ${task.names.length} nodes. The player is at ${task.names[current]}. ${goalText}`);
  const [below, edges, nodes, above] = [0, 1, 2, 3].map(() => addShape(svg, "g", {}));
  const line = (node, other) => ({ x1: x[node], y1: y[node], x2: x[other], y2: y[other] });

  // A move that leads nowhere is a stub.
  function lineOfMove(node, action) {
    const target = action ? children[node][action - 1] : task.parents[node];
    if (action !== null && target >= 0) return line(node, target);
    const aside = action && action <= task.k ? 30 * ((action - 1) / Math.max(task.k - 1, 1) - 0.5) : 0;
    return { ...line(node, node), x2: x[node] + aside, y2: y[node] + (action ? 50 : -30) };
  }

  const isOnWay = (node) => node === current || children[node].some(isOnWay);
  const shown = [...task.names.keys()].filter((node) => !hidden || !node || isOnWay(task.parents[node]));
  const groups = {};
  for (const node of shown.toSorted((a, b) => (a === goal || a === current) - (b === goal || b === current))) {
    const seen = visited.has(node), parent = task.parents[node], centre = { cx: x[node], cy: y[node] };
    if (node) addShape(edges, "line", { ...line(parent, node), class: seen ? "visited" : "" });
    if (node && heat.edges[node] > FAINTEST) addShape(below, "line", { ...line(parent, node), class: "heat", opacity: heat.edges[node] });
    if (heat.nodes[node] > FAINTEST) addShape(below, "circle", { ...centre, r: radiusOf(node) + 7, class: "heat", opacity: heat.nodes[node] });
    const kinds = { visited: seen, goal: node === goal, current: node === current };
    groups[node] = addShape(nodes, "g", { class: classesOf(kinds), "data-node": node });
    addShape(groups[node], "circle", { ...centre, r: radiusOf(node) });
  }

  // A cross stands in the lower part of its edge, below the name of the upper node.
  for (const [node, action, style = "mistake"] of mistakes) {
    const move = lineOfMove(node, action), part = move.y2 > move.y1 ? (move.y2 - move.y1 < LEVEL ? 0.9 : 0.66) : move.y1 - move.y2 < LEVEL ? 0.8 : 0.3;
    const [across, down] = [move.x1 + part * (move.x2 - move.x1), move.y1 + part * (move.y2 - move.y1)];
    const mark = addShape(edges, "g", { class: style });
    addShape(mark, "line", move);
    addShape(mark, "path", { d: `M${across - 5} ${down - 5}l10 10m0 -10l-10 10` });
    lettering.reserve(across, 8, down + 4);
  }
  const leavesUnder = (node) => children[node].reduce((sum, child) => sum + leavesUnder(child), 0) || 1;
  const label = (node) => {
    const first = y[node] + radiusOf(node) + 13, rows = children[node].length ? [first] : [first, first + 13, first + 26];
    if (!hidden || visited.has(node)) lettering.write(groups[node], task.names[node], x[node], rows);
  };
  label(current);
  chances.forEach((chance, action) => {
    if (chance < 0.005) return;
    const move = lineOfMove(current, action), at = (move.y1 + 2 * move.y2) / 3;
    addShape(edges, "line", { ...move, class: "chance", "stroke-width": 1 + 6 * chance });
    lettering.write(above, `${Math.round(100 * chance)}%`, (move.x1 + 2 * move.x2) / 3, [at + 4, at - 9, at - 22], "chance");
  });
  // Among crowded nodes, a name could be taken for its neighbour's. Those near the agent come first.
  for (const node of new Set([...children[current], ...path.toReversed(), ...shown])) {
    if (node !== current && node in groups && gap * leavesUnder(node) >= 24) label(node);
  }

  // The drawing itself takes the click, since its parts may be replaced between press and release.
  svg.classList.toggle("clickable", Boolean(onNode));
  svg.onclick = (event) => {
    const corner = svg.getBoundingClientRect();
    const distance = (node) => Math.hypot(corner.x + x[node] - event.clientX, corner.y + y[node] - event.clientY);
    const [nearest] = onNode ? shown.filter(isTarget).sort((a, b) => distance(a) - distance(b)) : [];
    if (nearest !== undefined && distance(nearest) <= REACH) onNode(nearest);
  };
}

// One head's attention, as `drawTree` takes it. A word is [kind, text, its node, whether it means the edge above], or null.
function heatOf(words, weights) {
  const heat = { nodes: {}, edges: {} };
  weights.forEach((weight, index) => {
    if (!words[index]) return;
    const [, , key, isEdge] = words[index], where = isEdge ? heat.edges : heat.nodes;
    where[key] = (where[key] ?? 0) + weight;
  });
  return heat;
}
