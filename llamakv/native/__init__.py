"""The only code that imports `llama_cpp`. It checks every call that could abort the process."""

from llamakv.native import build

# `llama_cpp` picks its libraries when it is first imported, whichever module here does that.
build.import_bindings()
