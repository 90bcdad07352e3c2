"""CMake files for building llama.cpp. This package has no Python of its own."""
