// The agent plays here, off the page's main thread.
let newestOrder;

// Plays a whole game. The heads of the role `off` give what they gave at a random probe where its fact was absent.
function play({ task, off }) {
  const game = new Game(task), decide = (isPaper ? paperModel : smallModel)(weights), decisions = [];
  while (!game.outcome) {
    const donors = weights.donors[off], probe = randomBelow(donors?.[0].length);
    const switched = (layer, head) => (hasRole([layer, head], off) ? donors[layer][probe][head] : undefined);
    const { logits, attention } = decide(game.turn(decisions.length), switched), chances = softmax(logits);
    let draw = Math.random();
    const action = chances.findIndex((chance) => (draw -= chance) < 0);
    decisions.push({ logits, chances, attention });
    game.step(action < 0 ? k : action);
  }
  return { actions: game.actions, outcome: game.outcome, decisions };
}

// Orders that pile up while it plays are out of date, all but the newest.
onmessage = ({ data: order }) => {
  newestOrder = order;
  setTimeout(() => {
    if (order !== newestOrder) return;
    const played = play(order);
    postMessage({ number: order.number, played: order.outcomeOnly ? played.outcome : played });
  });
};
