# A control for ranked: the order should follow the prior, not the children's numbers.
goal_prior: [0.1, 0.6, 0.3]
gamma: 0.9
entropy_coef: 0.02
eval_depths: [1, 2, 3]
analyze: false
