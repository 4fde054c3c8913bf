"""How models write reasoning and tool calls: descriptions, and the parser and grammar they give."""
