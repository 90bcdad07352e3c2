"""Decide which tokens go into each decode step, and run it."""
