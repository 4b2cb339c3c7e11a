// The tree drawing and the step controls that the evaluation and analysis pages share.
"use strict";
const byId = (id) => document.getElementById(id);
const actionText = (action) => (action === 0 ? "up()" : `down(${action})`);

function addText(parent, tag, text, className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function childrenOf(task) {
  const children = task.names.map(() => []);
  task.parents.forEach((parent, node) => node && children[parent].push(node));
  return children;
}

// `path` lists the nodes stood on so far. `heat` gives nodes, and the edges above them, a weight from 0 to 1.
function drawTree(task, path, heat = { nodes: {}, edges: {} }) {
  const svg = byId("tree"), children = childrenOf(task), x = [], y = [];
  const leafCount = children.filter((list) => !list.length).length;
  const gap = Math.min(90, Math.max(7, 1050 / leafCount)), radius = Math.min(9, gap / 2.6);
  let leaves = 0;
  (function place(node, depth) {
    children[node].forEach((child) => place(child, depth + 1));
    const own = children[node];
    x[node] = own.length ? (x[own[0]] + x[own.at(-1)]) / 2 : 30 + gap * (leaves++ + 0.5);
    y[node] = 22 + 64 * depth;
  })(0, 0);
  svg.replaceChildren();
  svg.setAttribute("width", 60 + gap * leafCount);
  svg.setAttribute("height", 56 + 64 * task.depth);
  const add = (parent, tag, attributes) => {
    const element = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const edges = add(svg, "g", {}), visited = new Set(path);
  task.names.forEach((name, node) => {
    const seen = visited.has(node) ? "visited" : "", parent = task.parents[node], current = node === path.at(-1);
    if (node) {
      const ends = { x1: x[parent], y1: y[parent], x2: x[node], y2: y[node] };
      add(edges, "line", { ...ends, class: "heat", style: "stroke-width: 10", opacity: heat.edges[node] ?? 0 });
      add(add(edges, "g", { class: seen }), "line", ends);
    }
    add(edges, "circle", { cx: x[node], cy: y[node], r: radius + 7, class: "heat", opacity: heat.nodes[node] ?? 0 });
    const group = add(svg, "g", { class: `${seen} ${name === task.goal ? "goal" : ""} ${current ? "current" : ""}` });
    add(add(group, "circle", { cx: x[node], cy: y[node], r: radius }), "title", {}).textContent = name;
    if (gap >= 36 || current) {
      add(group, "text", { x: x[node], y: y[node] + radius + 14 }).textContent = name.length > 12 ? `${name.slice(0, 11)}…` : name;
    }
  });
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
