# A control for forget: its base is not taught to compare names.
extends: forget
base_same_name: 0
eval_depths: [4]
analyze: false
