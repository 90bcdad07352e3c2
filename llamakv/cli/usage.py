"""The error for a command line that is wrong whatever the model."""

from llamakv.errors import LlamaKVError


class UsageError(LlamaKVError):
    """An argument or a flag is missing, unknown or out of range."""
