# A control for ranked: without a discount, no order pays more than another.
goal_prior: [0.3, 0.1, 0.6]
gamma: 1.0
entropy_coef: 0.02
eval_depths: [1, 2, 3]
analyze: false
