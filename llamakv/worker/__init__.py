"""The thread that owns the model: its commands, the scheduler, sampling and drafts."""
