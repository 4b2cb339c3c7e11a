from hub_cards.commands import dataset_command as main  # noqa: F401  SHIM
