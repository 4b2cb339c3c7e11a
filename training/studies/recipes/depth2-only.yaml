# No curriculum: the default budget, all at depth 2.
depths: [2]
eval_depths: [1, 2, 3, 4]
