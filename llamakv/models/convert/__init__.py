"""Convert a safetensors model of the Llama, GPT-2 or BERT architecture to GGUF, without torch."""

from llamakv.models.convert.conversion import Conversion, check_architecture

__all__ = ["Conversion", "check_architecture"]
