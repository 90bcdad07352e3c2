"""From files and folders to the text that a person would read in them."""
