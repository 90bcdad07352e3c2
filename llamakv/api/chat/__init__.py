"""Conversations: a history of messages that grows by one turn at a time."""
