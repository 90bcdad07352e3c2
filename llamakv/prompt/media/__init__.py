"""Images, audio and video in messages: the parts that name them, and where they may come from."""
