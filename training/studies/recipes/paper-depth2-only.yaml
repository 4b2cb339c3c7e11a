# No curriculum: all at depth 2.
extends: paper
depths: [2]
