"""Render a chat template in a sandbox, and probe what it can do."""
