"""Check the engine on a random model of every architecture that llama.cpp knows."""
