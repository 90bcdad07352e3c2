"""What reading one file gives."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reading:
    """A file's text, or why there is none."""

    text: str = ""
    fault: str | None = None
    """Why it is skipped, as a clause with any fix after it."""
    warning: str | None = None
    """What is doubtful in the text or missing from it, in words that follow the file's name."""
    lasting: bool = True
    """Whether the same bytes would always give this, so that they need not be read again."""
