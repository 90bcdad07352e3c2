"""Saved conversations and document sets: their manifests and their KV."""
