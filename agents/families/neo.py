"""GPT-Neo, the small model's architecture, imported without a visit to the Hub.

On import, transformers' module asks whether flash attention is available. Where `kernels` is installed, as
it is with `transformers[serving]`, finding out tries to download and run code from the Hub, and ignores
`USE_HUB_KERNELS`. The answer only decides whether a local function is imported, so we say yes.
"""

from unittest.mock import patch

with patch("transformers.modeling_flash_attention_utils.is_flash_attn_available", return_value=True):
    from transformers import GPTNeoConfig, GPTNeoForCausalLM

__all__ = ["GPTNeoConfig", "GPTNeoForCausalLM"]
