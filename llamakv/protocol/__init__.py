"""OpenAI's and Anthropic's wire shapes, to and from our types. No I/O and no web framework."""
