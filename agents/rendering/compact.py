from agents.rendering.text import CompactFormat as CompactFormat
