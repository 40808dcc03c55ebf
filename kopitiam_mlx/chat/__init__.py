"""Chat templates, reasoning and tool calls: text in, text out, and no model."""
