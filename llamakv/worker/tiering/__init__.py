"""Move KV between the pool and the tiers, without making the worker wait for storage."""
