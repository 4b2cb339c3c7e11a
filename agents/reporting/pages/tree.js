// The drawing of a tree, which all pages share.
"use strict";
const FAINTEST = 0.004, LEVEL = 60, TOP = 36, MARGIN = 12, NARROWEST = 12, WIDEST = 150, LONGEST_LABEL = 22;
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: "11px ui-monospace, monospace" });
const graphemes = (text) => Array.from(new Intl.Segmenter().segment(text), (part) => part.segment);
const labelCache = new WeakMap();

function childrenOf(task) {
  const children = task.names.map(() => []);
  task.parents.forEach((parent, node) => node && children[parent].push(node));
  return children;
}

// A path loses its parent's part, and a long name its middle. Names that would then look alike stay whole.
function labelsOf(task) {
  if (labelCache.has(task)) return labelCache.get(task);
  const own = task.names.map((name, node) => {
    const above = task.names[task.parents[node]], folder = name.slice(0, name.lastIndexOf("/"));
    return node && (folder === above || folder.endsWith(`/${above}`)) ? name.slice(folder.length + 1) : name;
  });
  const short = own.map(graphemes).map((letters) =>
    (letters.length > LONGEST_LABEL ? [...letters.slice(0, 9), "…", ...letters.slice(-10)] : letters).join(""));
  const namesOf = new Map(short.map((label) => [label, new Set()]));
  short.forEach((label, node) => namesOf.get(label).add(own[node]));
  return labelCache.set(task, short.map((label, node) => (namesOf.get(label).size > 1 ? own[node] : label))).get(task);
}

// Leaves are evenly spaced, and a node stands above the middle of its children. A tree too wide for its frame scrolls.
function layOut(children, room) {
  const leafCount = children.filter((list) => !list.length).length, x = [], y = [];
  const gap = Math.min(WIDEST, Math.max(NARROWEST, (room - 2 * MARGIN) / leafCount));
  const width = Math.max(room, 2 * MARGIN + gap * leafCount), left = (width - gap * leafCount) / 2;
  let leaves = 0;
  (function place(node, depth) {
    const own = children[node];
    own.forEach((child) => place(child, depth + 1));
    x[node] = own.length ? (x[own[0]] + x[own.at(-1)]) / 2 : left + gap * (leaves++ + 0.5);
    y[node] = TOP + LEVEL * depth;
  })(0, 0);
  return { x, y, gap, width, height: Math.max(...y) + 56, radius: Math.min(10, gap / 2.7) };
}

function addShape(parent, tag, attributes) {
  const element = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Returns a function that writes a text at the first of some heights where it covers no earlier text.
function textWriter(width) {
  const taken = [];
  return (parent, text, x, heights, className = "") => {
    const half = ruler.measureText(text).width / 2 + 3, centre = Math.max(half, Math.min(width - half, x));
    const y = heights.find((y) => !taken.some((box) => Math.abs(box.y - y) < 13 && Math.abs(box.centre - centre) < box.half + half));
    if (y === undefined) return;
    taken.push({ centre, half, y });
    addShape(parent, "text", { x: centre, y, class: className }).textContent = text;
  };
}

// path: the nodes stood on so far. heat: a weight from 0 to 1 for nodes, and for the edges above them.
// chances: the probability of each action where the agent stands. mistakes: [node, action] for each move to mark.
// hidden: draw only what has been seen, and the children of the current node. onNode: called with a node that is clicked.
function drawTree(task, { path, heat = { nodes: {}, edges: {} }, chances = [], mistakes = [], hidden = false, onNode }) {
  const svg = document.getElementById("tree"), frame = svg.parentNode, children = childrenOf(task), labels = labelsOf(task);
  const { x, y, gap, width, height, radius } = layOut(children, frame.clientWidth);
  const visited = new Set(path), current = path.at(-1), write = textWriter(width);
  svg.replaceChildren();
  svg.setAttribute("width", width);
  svg.setAttribute("height", height);
  const [below, edges, nodes, above] = [0, 1, 2, 3].map(() => addShape(svg, "g", {}));
  const line = (node, other) => ({ x1: x[node], y1: y[node], x2: x[other], y2: y[other] });

  // A move that leads nowhere is a stub.
  function lineOfMove(node, action) {
    const target = action ? children[node][action - 1] : task.parents[node];
    if (action !== null && target >= 0) return line(node, target);
    const aside = action && action <= task.k ? 30 * ((action - 1) / Math.max(task.k - 1, 1) - 0.5) : 0;
    return { ...line(node, node), x2: x[node] + aside, y2: y[node] + (action ? 40 : -28) };
  }

  const groups = task.names.map((name, node) => {
    const seen = visited.has(node), parent = task.parents[node];
    if (hidden && !seen && parent !== current) return null;
    if (node) addShape(edges, "line", { ...line(parent, node), class: seen ? "visited" : "" });
    if (node && heat.edges[node] > FAINTEST) addShape(below, "line", { ...line(parent, node), class: "heat", opacity: heat.edges[node] });
    if (heat.nodes[node] > FAINTEST) addShape(below, "circle", { cx: x[node], cy: y[node], r: radius + 7, class: "heat", opacity: heat.nodes[node] });
    const kinds = { visited: seen, goal: name === task.goal && !hidden, current: node === current, clickable: onNode };
    const group = addShape(nodes, "g", { class: Object.keys(kinds).filter((kind) => kinds[kind]).join(" "), "data-node": node });
    addShape(group, "circle", { cx: x[node], cy: y[node], r: 1.35 * radius, class: "target" });
    addShape(addShape(group, "circle", { cx: x[node], cy: y[node], r: radius }), "title", {}).textContent = hidden && !seen ? "not seen yet" : name;
    group.onclick = () => onNode?.(node);
    return group;
  });

  const label = (node) => {
    const first = y[node] + radius + 13, rows = children[node].length ? [first, first + 13] : [first, first + 13, first + 26];
    if (groups[node] && !(hidden && !visited.has(node))) write(groups[node], labels[node], x[node], rows);
  };
  label(current);
  chances.forEach((chance, action) => {
    if (chance < 0.005) return;
    const move = lineOfMove(current, action), at = (move.y1 + 2 * move.y2) / 3;
    addShape(edges, "line", { ...move, class: "chance", "stroke-width": 1 + 6 * chance });
    write(above, `${Math.round(100 * chance)}%`, (move.x1 + 2 * move.x2) / 3, [at + 4, at - 9, at - 22], "chance");
  });
  // Where there is no room for every name, those near the agent come first.
  const rest = [...task.names.keys()].filter((node) => children[node].length || gap >= 2 * NARROWEST);
  for (const node of new Set([...children[current], ...path.toReversed(), ...rest])) if (node !== current) label(node);
  for (const [node, action] of mistakes) {
    const move = lineOfMove(node, action), mark = addShape(above, "g", { class: "mistake" });
    addShape(mark, "line", move);
    addShape(mark, "path", { d: `M${(move.x1 + 2 * move.x2) / 3 - 6} ${(move.y1 + 2 * move.y2) / 3 - 6}l12 12m0 -12l-12 12` });
  }

  const isFar = (place, start, size) => place < start + size / 6 || place > start + (5 * size) / 6;
  if (isFar(x[current], frame.scrollLeft, frame.clientWidth)) frame.scrollLeft = x[current] - frame.clientWidth / 2;
  if (isFar(y[current], frame.scrollTop, frame.clientHeight)) frame.scrollTop = y[current] - frame.clientHeight / 2;
}

// One head's attention, as `drawTree` takes it. A word is [kind, text, the node where it was read], or null.
// `calls` has the text of each action.
function heatOf(words, weights) {
  const heat = { nodes: {}, edges: {} };
  weights.forEach((weight, index) => {
    if (!words[index]) return;
    const [, , key, isEdge] = words[index], where = isEdge ? heat.edges : heat.nodes;
    where[key] = (where[key] ?? 0) + weight;
  });
  return heat;
}
