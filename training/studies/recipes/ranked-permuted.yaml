# A control for ranked: the order should follow the prior, not the children's numbers.
extends: ranked
goal_prior: [0.1, 0.6, 0.3]
