from hub_cards.commands import demo_command as main  # noqa: F401  SHIM
