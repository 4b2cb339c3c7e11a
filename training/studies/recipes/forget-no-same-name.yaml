# A control for forget: its base does not learn whether a name equals the one before.
extends: forget
base_same_name: 0
eval_depths: [4]
analyze: false
