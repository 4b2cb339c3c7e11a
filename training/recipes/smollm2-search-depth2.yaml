# The first two stages of smollm2-search, so no tree is deeper than 2.
extends: smollm2-search
stages: [1:0.3+2:0.3+2full:0.4, 1:0.05+2:0.65+2full:0.3]
stage_episodes: [640, 896]
max_steps: 192
eval_depths: [2]
eval_episodes: 100
save_steps: 16
save_total_limit: 1

# From step 4 on, each schedule then has the values that it has in smollm2-search.
lr_scheduler_kwargs: {num_decay_steps: 112, decay_type: linear, min_lr_ratio: 0.3636}
lam_fraction: 0.8
final_entropy_coef: 0.0075
exploration_fraction: 0.8
