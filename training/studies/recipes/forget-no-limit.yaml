# A control for forget: it has the tool, but a memory that no game fills.
extends: forget
memory: own:1000
draw_memory: false
eval_depths: [4]
max_positions: 3072
