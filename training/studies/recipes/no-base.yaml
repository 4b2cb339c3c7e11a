# PPO from random weights. With no recall to protect, attention learns at the full rate.
base_steps: 0
attention_lr_scale: 1
eval_depths: [1, 2, 3, 4]
