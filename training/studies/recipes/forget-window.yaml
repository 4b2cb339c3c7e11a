# A control for forget: a window of the same size in place of the tool.
extends: forget
memory: last:16
eval_depths: [4]
analyze: false
