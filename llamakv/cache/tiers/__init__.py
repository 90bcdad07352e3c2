"""KV outside the pool: its keys and formats, and the stores that hold it."""
