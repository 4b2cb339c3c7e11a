from training.chat_warmup.switches import turn_off_switches as turn_off_switches  # noqa: F401  SHIM
