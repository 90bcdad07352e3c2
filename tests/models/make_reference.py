"""Write reference.json: the token ids and logprobs that transformers gives, in float32.

Run `python -m tests.models.make_reference` in an environment with torch, transformers and gguf.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from tests.models.checkpoints import PROMPT, TEXTS, VARIANTS, write_checkpoint

REPOSITORIES = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]


def reference(folder):
    # This class follows tokenizer.json to the letter; the per-model classes rebuild parts of it.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer.encode(PROMPT)])).logits[0, -1]
    best = logits.log_softmax(-1).topk(8)
    return {
        "ids": [tokenizer.encode(text) for text in TEXTS],
        "best": best.indices.tolist(),
        "logprobs": [round(value, 4) for value in best.values.tolist()],
    }


if __name__ == "__main__":
    entries = {"made_with": f"transformers {transformers.__version__}, torch {torch.__version__}"}
    entries |= {repo: reference(snapshot_download(repo)) for repo in REPOSITORIES}
    with tempfile.TemporaryDirectory() as root:
        for name, options in VARIANTS.items():
            entries[name] = reference(write_checkpoint(Path(root, name), **options))
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    Path(__file__).with_name("reference.json").write_text(f"{{\n{lines}\n}}\n")
