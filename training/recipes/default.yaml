# The default run. Every setting keeps its default, which training/options.py holds.
depths: [1, 2]
