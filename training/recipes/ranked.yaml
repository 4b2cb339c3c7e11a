# Imbalanced goals and a discount, which should give ranked DFS. A lower entropy bonus lets an order form.
goal_prior: [0.3, 0.1, 0.6]
gamma: 0.9
entropy_coef: 0.02
eval_depths: [1, 2, 3]
analyze: false
