"""The architectures that llama.cpp treats unlike the rest, and has no function to tell of.

`python -m tests.architectures` finds any that are missing here.
"""

INDEXED_HYBRIDS = frozenset({"glm5-next", "kimi-k31", "qwen4exp"})
"""Their memory aborts if asked to share a range of cells."""

STREAM_PER_SEQUENCE = frozenset({"deepseek4", "deepseek41"})
"""Each sequence has compressed buffers of its own, even in a unified pool."""

IGNORE_OUTPUT_FLAGS = frozenset({"cogvlm"})
"""Their graph gives the logits of a batch's first tokens, whichever were asked for."""

ONE_SEQUENCE_AT_A_TIME = frozenset({"plamo2"})
"""With several in a batch, their graph writes the states to the wrong place, or aborts."""
