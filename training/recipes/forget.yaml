# The small model learns from reward what to forget. It is paid for the goal, and for nothing else.
memory: own:16
draw_memory: true

# The first layer reaches the name before. With few names, the base meets every pair of them often.
window: 4
name_pool: 128
max_positions: 512
base_steps: 1800
base_lengths: [8, 24, 48]
base_weight_decay: 0.4
# With a weight of 1, half of all bases never learn to compare a name with the one before.
base_same_name: 4.0
# Without it, a few pairs of names are confused, and a long game meets them all.
base_name_noise: 0.8

max_steps: 1120
learning_rate: 0.002
attention_lr_scale: 0.01
# The critic cannot see what was erased, so the credit must come from the end of the game.
lam: 0.9
entropy_coef: 0.03
final_entropy_coef: 0.0
exploration_coef: 0.03
exploration_fraction: 0.35
