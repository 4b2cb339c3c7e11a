# No curriculum: all at depth 1.
extends: paper
depths: [1]
