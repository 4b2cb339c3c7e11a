from agents.rendering.text import ChatFormat as ChatFormat
