format_version: 3
eval_episodes: 2
analyze: false
eval_depths: [1]
threads: 1
