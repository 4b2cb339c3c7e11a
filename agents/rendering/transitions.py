from agents.rendering.words import TransitionFormat as TransitionFormat
