"""Drop tokens from a running request, and move the rest up without computing them again."""
