"""How an episode becomes token ids. Start at `base.py`.

base.py       turns, renderings, and what every format offers
words.py      one token a word, for the small model, and one token a transition, for the paper's
text.py       the compact transcript and the chat, in a pretrained model's own tokens
prompts.py    whole prompts, for a model that was not trained here
encoding.py   text and chats as token ids, so that no name becomes a control token
stock.py      the templates and settings with which stock tools play a saved agent
"""
