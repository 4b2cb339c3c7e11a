# smollm2-search with a short evaluation. The study of circuits trains seeds 0 and 2 with it, to analyse them.
extends: smollm2-search
eval_depths: [2, 3]
eval_episodes: 50
