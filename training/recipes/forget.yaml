# The small model learns from reward what to forget. It is paid for the goal, and for nothing else.
memory: own:16
draw_memory: true
name_pool: 128
window: 4
mlp_size: 128
name_size: 32
max_positions: 512
base_lengths: [8, 24, 48, 48]
base_same_name: 1.0
base_steps: 1200
lam: 0.9
entropy_coef: 0.04
final_entropy_coef: 0.01
attention_lr_scale: 0.1
max_steps: 1000
