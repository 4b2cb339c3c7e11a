// The forward passes of the small model and of the paper's. page.py lays out the weights.
// Each returns `decide(context, patches)`, to be called for each move of a game. `patches` may have outputs to put in the place
// of some heads' own. The attention is on each turn's status, name and move.
const modelOf = (agent) => (agent.layers ? smallModel : paperModel)(agent);
const floats = (text) => new Float32Array(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
const unpack = (json) => JSON.parse(json, (_, value) => (typeof value === "string" ? floats(value) : value));
const sum = (values) => values.reduce((a, b) => a + b, 0);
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

function layerNorm([scale, shift], x, epsilon) {
  const mean = sum(x) / x.length, centred = x.map((value) => value - mean);
  const spread = Math.sqrt(dot(centred, centred) / x.length + epsilon);
  return centred.map((value, index) => (value / spread) * scale[index] + shift[index]);
}

function gelu(x) { // erfc by Abramowitz and Stegun's 7.1.26, which is good to 2e-7.
  const z = Math.abs(x) / Math.SQRT2, t = 1 / (1 + 0.3275911 * z);
  const series = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592].reduce((value, term) => value * t + term);
  const tail = (series * t * Math.exp(-z * z)) / 2;
  return x * (x < 0 ? tail : 1 - tail);
}

// A GPT-Neo, which keeps the keys and values of the tokens that it has read.
function smallModel({ words, positions, layers, norm, output, heads, width, epsilon }) {
  const caches = layers.map(() => []), size = width / heads;

  function read(token, patches) {
    const position = caches[0].length, attention = [];
    let stream = Float64Array.from(row(words, token, width));
    if (positions) stream = plus(stream, row(positions, position, width));
    layers.forEach((layer, index) => {
      const x = layerNorm(layer.ln_1, stream, epsilon), query = linear(layer.q_proj, x), outputs = new Float64Array(width);
      caches[index].push([linear(layer.k_proj, x), linear(layer.v_proj, x)]);
      const seen = caches[index].slice(-layer.window);
      for (let head = 0; head < heads; head++) {
        const own = row(query, head, size), mixed = row(outputs, head, size);
        const shares = softmax(seen.map(([key]) => dot(own, key, head * size)));
        shares.forEach((share, at) => {
          for (let part = 0; part < size; part++) mixed[part] += share * seen[at][1][head * size + part];
        });
        mixed.set(patches?.[`L${index}H${head}`] ?? mixed);
        attention.push(Array(position + 1 - seen.length).fill(0).concat(shares).slice(1));
      }
      stream = plus(stream, linear(layer.out_proj, outputs));
      stream = plus(stream, linear(layer.c_proj, linear(layer.c_fc, layerNorm(layer.ln_2, stream, epsilon)).map(gelu)));
    });
    return { logits: linear(output, layerNorm(norm, stream, epsilon)), attention };
  }

  // The vocabulary is padding, the start, three statuses, the actions and then the names.
  return (context, patches) => {
    const { status, name } = context.at(-1), previous = context.at(-2);
    for (const cache of caches) cache.length = 3 * (context.length - 1); // This drops what was forgotten.
    read(previous ? 5 + previous.action : 1);
    read(2 + status);
    return read(6 + k + name, patches);
  };
}

// The paper's two heads: one compares names and reads moves, and the other compares and reads statuses.
function paperModel({ B, C, output, pool }) {
  return (context, patches) => {
    const { status, name } = context.at(-1), earlier = [{ name: pool, action: k + 1 }, ...context.slice(0, -1)];
    const history = softmax(earlier.map((turn) => B[turn.name * (pool + 1) + name]));
    const failure = softmax(context.map((turn) => C[turn.status * 3 + status]));
    const moves = Array(k + 2).fill(0), statuses = [...moves];
    context.forEach((turn, at) => {
      moves[earlier[at].action] += history[at];
      statuses[turn.status] += failure[at];
    });
    const logits = linear(output, [...(patches?.L0H0 ?? moves), ...(patches?.L0H1 ?? statuses)]);
    return { logits, attention: [history.slice(1).flatMap((share) => [0, 0, share]), failure.flatMap((share) => [share, 0, 0])] };
  };
}
