"""Which tokens are where: the prefix tree, and the sequences of the KV pool."""
