# Binary trees.
k: 2
