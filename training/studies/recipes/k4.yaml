# Four children a node.
k: 4
eval_depths: [1, 2, 3, 4]
