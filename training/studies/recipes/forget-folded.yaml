# A control for forget: the environment folds the context, and there is no tool.
extends: forget
memory: folded
draw_memory: false
eval_depths: [4]
analyze: false
