"""Races of llamakv against its peers. Run `python -m benchmarks --help`."""
