"""Convert a safetensors model of the Llama or GPT-2 architecture to GGUF, without torch."""

from llamakv.models.convert.conversion import Conversion, check_architecture

__all__ = ["Conversion", "check_architecture"]
