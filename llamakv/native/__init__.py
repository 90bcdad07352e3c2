"""The only code that imports `llama_cpp`. It checks every call that could abort the process."""
