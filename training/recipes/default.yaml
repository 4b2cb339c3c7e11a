# The default run. Every setting keeps its default, which training/config.py holds.
depths: [1, 2]
