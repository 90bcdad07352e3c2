"""Write reference.json: the log-likelihoods that transformers gives for the task, in float32.

Run `python -m tests.evaluation.make_reference` in an environment with torch and transformers.
"""

import json
from pathlib import Path

import torch
import transformers

from tests.evaluation.task import QUESTIONS, TEXT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def loglikelihood(context, continuation):
        ids = torch.tensor([context + continuation])
        with torch.no_grad():
            logprobs = model(ids).logits[0, len(context) - 1 : -1].log_softmax(-1)
        return round(logprobs[range(len(continuation)), continuation].sum().item(), 4)

    encode = tokenizer.encode
    entries = {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "choices": [
            [loglikelihood(encode(context), encode(f" {choice}")) for choice in choices]
            for context, choices in QUESTIONS
        ],
        "text": loglikelihood([tokenizer.bos_token_id], encode(TEXT)),
    }
    Path(__file__).with_name("reference.json").write_text(json.dumps(entries) + "\n")
