"""From a model's name and the engine's options to a context that is ready to decode."""
