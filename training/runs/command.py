from training.ppo import main as main
