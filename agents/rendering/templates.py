from agents.rendering.stock import extend_template as extend_template
