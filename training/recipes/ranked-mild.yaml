# The paper's own prior, in which each child is 0.9 times as likely as the one before.
goal_prior: [0.369, 0.3321, 0.2989]
gamma: 0.9
entropy_coef: 0.02
eval_depths: [1, 2, 3]
analyze: false
