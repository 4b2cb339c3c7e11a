// The drawings and the step controls that all pages share.
"use strict";
const byId = (id) => document.getElementById(id);
const FAINTEST = 0.004;

function addText(parent, tag, text, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function childrenOf(task) {
  const children = task.names.map(() => []);
  task.parents.forEach((parent, node) => node && children[parent].push(node));
  return children;
}

// `path` lists the nodes stood on so far. `heat` gives nodes, and the edges above them, a weight from 0 to 1.
// If `hidden`, only the nodes on the path are drawn.
function drawTree(task, path, heat = { nodes: {}, edges: {} }, hidden = false) {
  const svg = byId("tree"), children = childrenOf(task), x = [], y = [];
  const leafCount = children.filter((list) => !list.length).length;
  const gap = Math.min(90, Math.max(3.5, (svg.parentNode.clientWidth - 40) / leafCount)), radius = Math.min(9, Math.max(2, gap / 2.6));
  let leaves = 0;
  (function place(node, depth) {
    children[node].forEach((child) => place(child, depth + 1));
    const own = children[node];
    x[node] = own.length ? (x[own[0]] + x[own.at(-1)]) / 2 : 20 + gap * (leaves++ + 0.5);
    y[node] = 22 + 64 * depth;
  })(0, 0);
  svg.replaceChildren();
  svg.setAttribute("width", 40 + gap * leafCount);
  svg.setAttribute("height", 56 + 64 * task.depth);
  const add = (parent, tag, attributes) => {
    const element = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const edges = add(svg, "g", {}), visited = new Set(path);
  task.names.forEach((name, node) => {
    if (hidden && !visited.has(node)) return;
    const seen = visited.has(node) ? "visited" : "", parent = task.parents[node], current = node === path.at(-1);
    if (node) {
      const ends = { x1: x[parent], y1: y[parent], x2: x[node], y2: y[node] };
      if (heat.edges[node] > FAINTEST) add(edges, "line", { ...ends, class: "heat", style: "stroke-width: 10", opacity: heat.edges[node] });
      add(add(edges, "g", { class: seen }), "line", ends);
    }
    if (heat.nodes[node] > FAINTEST) add(edges, "circle", { cx: x[node], cy: y[node], r: radius + 7, class: "heat", opacity: heat.nodes[node] });
    const group = add(svg, "g", { class: `${seen} ${name === task.goal ? "goal" : ""} ${current ? "current" : ""}`, "data-node": node, "data-x": x[node] });
    add(add(group, "circle", { cx: x[node], cy: y[node], r: Math.max(radius, current || name === task.goal ? 5 : 0) }), "title", {}).textContent = name;
    if (gap >= 36 || current) {
      add(group, "text", { x: x[node], y: y[node] + radius + 14 }).textContent = name.length > 12 ? `${name.slice(0, 11)}…` : name;
    }
  });
}

// One head's attention, as a weight for each word. A word is [kind, text, the node where it was read], or null.
// `calls` has the text of each action. This writes the transcript, and returns the heat for `drawTree`.
function drawAttention(task, calls, words, weights) {
  const children = childrenOf(task), heat = { nodes: {}, edges: {} }, log = byId("log");
  let count = 0;
  weights.forEach((weight, index) => {
    if (!words[index]) return;
    const [kind, text, node] = words[index], child = calls.findIndex((call) => text.startsWith(call));
    const edge = child > 0 && (kind === "move" ? children[node][child - 1] : kind === "transition" && node);
    const [where, key] = edge ? [heat.edges, edge] : [heat.nodes, node];
    where[key] = (where[key] ?? 0) + weight;
    // Only what has changed is touched, which keeps a long game smooth.
    if (count === log.children.length) log.append(document.createElement("span"), " ");
    const span = log.children[count++], shown = Number(weight.toFixed(3));
    const wanted = { textContent: text, title: `attention ${shown}`, className: index === weights.length - 1 ? "now" : "" };
    if (Object.keys(wanted).some((name) => span[name] !== wanted[name])) Object.assign(span, wanted).style.background = `rgba(230, 159, 0, ${shown})`;
  });
  while (log.childNodes.length > 2 * count) log.lastChild.remove();
  log.scrollTop = log.scrollHeight;
  return heat;
}

// Calls `show(step)` on every change, and returns a function that sets the last and the current step.
function stepper(show) {
  const slider = byId("step");
  const go = (step) => {
    slider.value = step;
    byId("position").textContent = `step ${slider.value} of ${slider.max}`;
    show(Number(slider.value));
  };
  slider.oninput = () => go(slider.value);
  byId("back").onclick = () => go(Number(slider.value) - 1);
  byId("next").onclick = () => go(Number(slider.value) + 1);
  document.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move && !event.target.matches("input, select")) go(Number(slider.value) + move);
  });
  return (last, step) => {
    slider.max = last;
    go(step);
  };
}
