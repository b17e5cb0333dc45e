"""Generated text to reply events: reasoning, content and tool calls."""
