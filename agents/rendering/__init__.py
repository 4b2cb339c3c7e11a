"""How an episode becomes token ids, and a reply a move. Start at `base.py`."""
