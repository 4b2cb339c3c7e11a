// The agent plays here, off the page's main thread. A worker first gets the weights, and then any number of orders.
let weights, roles, newestOrder;

// The heads of the role `off` give what they gave where its fact was absent, at the donor that `donorAt(turn)` picks.
function play(task, off, drawAt, donorAt) {
  const game = new Game(task), decide = (weights.B ? paperModel : smallModel)(weights), decisions = [];
  for (let turn = 0; !game.outcome; turn++) {
    const donor = off && donorAt(turn) % weights.donors[off][0].length;
    const switched = (layer, head) => (roles[off]?.some(([l, h]) => l === layer && h === head) ? weights.donors[off][layer][donor][head] : undefined);
    const { logits, attention } = decide(game.turn(turn), switched), chances = softmax(logits);
    let draw = drawAt(turn);
    const action = chances.findIndex((chance) => (draw -= chance) < 0);
    decisions.push({ logits, chances, attention });
    game.step(action < 0 ? chances.length - 1 : action);
  }
  return { actions: game.actions, outcome: game.outcome, decisions };
}

// Orders that pile up while it plays are out of date, all but the newest.
onmessage = ({ data }) => {
  if (data.packed) return ([weights, roles] = [unpack(data.packed), data.roles]);
  newestOrder = data;
  setTimeout(() => {
    if (data !== newestOrder) return;
    const { number, task, off, draws, donors, endingOnly } = data;
    const played = play(task, off, (turn) => draws[turn], (turn) => donors[turn]);
    postMessage({ number, played: endingOnly ? played.outcome : played });
  });
};
