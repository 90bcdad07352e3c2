"""A request: its frozen description, its private state, and the report on how it ended."""
