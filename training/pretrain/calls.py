"""The former entry of the warm-up, until its callers have moved."""

from typing import Any

from training import chat_warmup
from training.options import RunOptions
from training.preparing import interfaces_to_train_in


def warm_up(
    model: Any,
    tokenizer: Any,
    args: Any,
    steps: int,
    peft_config: Any,
    interface: Any = None,
    recall_steps: int = 0,
    recall_layers: Any = None,
    call_layers: Any = None,
    recall_tokens: int = 800,
) -> Any:
    run = RunOptions(
        call_steps=steps,
        call_layers=call_layers,
        recall_steps=recall_steps,
        recall_layers=recall_layers,
        recall_tokens=recall_tokens,
    )
    return chat_warmup.warm_up(
        model, tokenizer, args, run, peft_config, interfaces_to_train_in(model, interface)
    )
