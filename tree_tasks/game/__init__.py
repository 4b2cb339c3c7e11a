"""The game: tasks, the rules of an episode, and reference searchers."""
