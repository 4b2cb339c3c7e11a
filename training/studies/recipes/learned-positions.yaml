# The default run, but its position embeddings train, in the base and in PPO.
learned_positions: true
eval_depths: [1, 2, 3, 4]
