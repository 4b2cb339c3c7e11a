"""PPO. Start at `trainer.py`."""
