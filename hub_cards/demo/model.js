// The forward passes of the small model and of the paper's, a token at a time. hub_cards/demo/page.py lays out the weights.
// Each returns `decide(turn, switched)`, to be called once for each turn of a game. A turn is { action, status, name },
// with the action that led there. `switched(layer, head)` may give an output to put in the place of a head's own.
const floats = (text) => new Float32Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
const unpack = (json) => JSON.parse(json, (_, value) => (typeof value === "string" ? floats(value) : value));
const row = (matrix, index, width) => matrix.subarray(index * width, (index + 1) * width);
const plus = (a, b) => a.map((value, index) => value + b[index]);

function dot(a, b, start = 0) {
  let total = 0;
  for (let index = 0; index < a.length; index++) total += a[index] * b[start + index];
  return total;
}

function softmax(scores) {
  const top = Math.max(...scores), powers = scores.map((score) => Math.exp(score - top)), total = sum(powers);
  return powers.map((power) => power / total);
}

const linear = ([weight, bias], x) =>
  new Float64Array(weight.length / x.length).map((_, index) => dot(x, weight, index * x.length) + (bias?.[index] ?? 0));

function layerNorm([scale, shift], x) {
  const mean = sum(x) / x.length, centred = x.map((value) => value - mean);
  const spread = Math.sqrt(dot(centred, centred) / x.length + weights.epsilon);
  return centred.map((value, index) => (value / spread) * scale[index] + shift[index]);
}

function gelu(x) { // erfc by Abramowitz and Stegun's 7.1.26, which is good to 2e-7.
  const z = Math.abs(x) / Math.SQRT2, t = 1 / (1 + 0.3275911 * z);
  const series = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592].reduce((value, term) => value * t + term);
  const tail = (series * t * Math.exp(-z * z)) / 2;
  return x * (x < 0 ? tail : 1 - tail);
}

// A GPT-Neo, which keeps the keys and values of the tokens that it has read.
function smallModel({ words, positions, layers, norm, output, heads, width }) {
  const caches = layers.map(() => []), size = width / heads;

  function read(token, switched) {
    const position = caches[0].length, attention = [];
    let stream = Float64Array.from(row(words, token, width));
    if (positions) stream = plus(stream, row(positions, position, width));
    layers.forEach((layer, index) => {
      const x = layerNorm(layer.ln_1, stream), query = linear(layer.q_proj, x), outputs = new Float64Array(width);
      caches[index].push([linear(layer.k_proj, x), linear(layer.v_proj, x)]);
      const seen = caches[index].slice(-layer.window);
      for (let head = 0; head < heads; head++) {
        const own = row(query, head, size), mixed = row(outputs, head, size);
        const shares = softmax(seen.map(([key]) => dot(own, key, head * size)));
        shares.forEach((share, at) => {
          for (let part = 0; part < size; part++) mixed[part] += share * seen[at][1][head * size + part];
        });
        mixed.set(switched?.(index, head) ?? mixed);
        attention.push(Array(position + 1 - seen.length).fill(0).concat(shares));
      }
      stream = plus(stream, linear(layer.out_proj, outputs));
      stream = plus(stream, linear(layer.c_proj, linear(layer.c_fc, layerNorm(layer.ln_2, stream)).map(gelu)));
    });
    return { logits: [...linear(output, layerNorm(norm, stream))], attention };
  }

  // The vocabulary is padding, the start, three statuses, the actions and then the names.
  return ({ action, status, name }, switched) => {
    read(action === undefined ? 1 : 5 + action);
    read(2 + status);
    return read(6 + k + name, switched);
  };
}

// The paper's two heads: one compares names and reads moves, and the other compares and reads statuses.
function paperModel({ B, C, output }) {
  const steps = [];
  return ({ action, status, name }, switched) => {
    steps.push({ before: steps.at(-1)?.name ?? pool, action: action ?? k + 1, status, name });
    const attention = [
      softmax(steps.map((step) => B[step.before * (pool + 1) + name])),
      softmax(steps.map((step) => C[step.status * 3 + status])),
    ];
    const outputs = ["action", "status"].flatMap((value, head) => {
      const mixed = Array(k + 2).fill(0);
      steps.forEach((step, at) => (mixed[step[value]] += attention[head][at]));
      return [...(switched(0, head) ?? mixed)];
    });
    return { logits: [...linear(output, outputs)], attention };
  };
}
