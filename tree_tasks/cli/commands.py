"""The subcommands of `tree-tasks`: the function that runs each, and what its help says that it does."""

COMMANDS = {
    "train": ("training.ppo:main", "Train an agent with PPO."),
    "evaluate": ("agents.evaluation.run:main", "Measure models on the same tasks. Run it again to continue."),
    "compare": ("training.compare:main", "Put evaluations and runs side by side, against the first."),
    "analyze": ("agents.circuits.command:main", "Look for the search circuit in a model's attention heads."),
    "play": ("agents.play:main", "Play in the terminal, or watch a model."),
    "dataset": (
        "hub_cards.commands:dataset_command",
        "Build tasks or trajectories, by default the benchmark.",
    ),
    "demo": ("hub_cards.commands:demo_command", "Write a page in which a small agent runs."),
    "export": ("hub_cards.commands:export_command", "Write an agent as a stock model, with its card."),
    "push": (
        "hub_cards.commands:push_command",
        "Publish an agent, a dataset, results or a playground on the Hub.",
    ),
    "serve": ("tree_tasks.cli.serve:main", "Serve the game as an OpenEnv environment."),
    "study": ("training.studies.command:main", "Run the studies and fill their pages. It can be continued."),
}
