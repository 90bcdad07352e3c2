"""What lies behind one reply: generate, run the tools that were called, and generate again."""
