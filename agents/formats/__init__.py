"""How an episode becomes token ids, and a reply a move. base.py says what every format offers."""
