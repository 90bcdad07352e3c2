"""The same replies and conversations, on any OpenAI-compatible server."""
