# The paper's setting for ranked DFS: its prior, discount, names and trained row.
# The entropy bonus works against any fixed order, so it falls to zero.
extends: paper
goal_prior: [0.369, 0.3321, 0.2989]
gamma: 0.9
train_up_row: true
final_entropy_coef: 0
eval_depths: [1, 2, 3]
analyze: false
name_pool: 50
