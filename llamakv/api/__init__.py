"""What users hold: engines and replies."""
