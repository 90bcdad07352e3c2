"""Messages and text to tokens."""
