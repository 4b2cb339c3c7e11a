from agents.rendering.words import BOS as BOS
from agents.rendering.words import COMPACT_TEMPLATE as COMPACT_TEMPLATE
from agents.rendering.words import SPECIAL_IDS as SPECIAL_IDS
from agents.rendering.words import build_tokenizer as build_tokenizer
from agents.rendering.words import keywords as keywords
