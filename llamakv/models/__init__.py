"""From a model's name to a GGUF file that is safe to load: find, download, convert, check."""

from llamakv.models.locate import resolve

__all__ = ["resolve"]
