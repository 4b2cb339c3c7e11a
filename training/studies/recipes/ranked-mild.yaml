# The paper's own prior, in which each child is 0.9 times as likely as the one before.
extends: ranked
goal_prior: [0.369, 0.3321, 0.2989]
