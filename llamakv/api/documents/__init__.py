"""Document sets: read from files, and pinned whole or searched by passage."""
