from agents.rendering.encoding import ChatTemplate as ChatTemplate
