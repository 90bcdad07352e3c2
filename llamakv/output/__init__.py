"""Tokens to events: whole characters, reasoning, calls, stops; and the grammars that bind them."""
