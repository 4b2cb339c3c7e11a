"""What models read and write, as plain text: chats, prompts and replies. Nothing here needs a tokenizer."""
