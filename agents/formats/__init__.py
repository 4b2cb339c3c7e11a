"""How an episode becomes token ids.

A format has a `name`, and `transcript(episode)`: a function that gives the ids up to the coming move, as the
episode goes on. One whose moves are scored or constrained also has `actions`, the tokens of each.
"""
