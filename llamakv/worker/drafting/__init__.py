"""Speculative decoding: guess tokens, so that one step can verify several."""
