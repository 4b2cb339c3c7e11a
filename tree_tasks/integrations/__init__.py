"""The game for other libraries: Gymnasium, TRL, OpenEnv and Inspect AI."""
