"""Build, test and race llamakv on a GPU machine that has no network."""
