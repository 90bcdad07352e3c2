"""Find a way to compute a model that neither crashes nor wastes this machine. See docs/builds.md.

Three kinds of child process take the risks, each once: `probe.py` for a build and some weight
types, `timing.py` for a mix of them, and `files.py` for a model's own header and options.
"""
