"""Convert safetensors of Llama, Granite MoE, GPT-2 or BERT to GGUF, without torch."""

from llamakv.models.convert.conversion import Conversion, check_architecture

__all__ = ["Conversion", "check_architecture"]
