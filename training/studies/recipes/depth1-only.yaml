# No curriculum: the default budget, all at depth 1.
depths: [1]
eval_depths: [1, 2, 3, 4]
