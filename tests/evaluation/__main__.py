"""Run lm-evaluation-harness against a server: `python -m tests.evaluation PATH_TO_LM_EVAL`.

The harness is too large for the suite. Install `lm-eval[api]` and `transformers` somewhere else.
Exits with 1 unless its log-likelihoods are those of transformers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from llamakv import BlockingEngine
from llamakv.server import create_app
from tests.engines import REAL_MODEL
from tests.evaluation.task import QUESTIONS, TEXT
from tests.server.serving import listening

TASKS = {
    "choices": (
        [{"context": context, "choices": choices} for context, choices in QUESTIONS],
        {"output_type": "multiple_choice", "doc_to_text": "context", "doc_to_target": 0}
        | {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]},
    ),
    "text": (
        [{"text": TEXT}],
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
        | {"metric_list": [{"metric": "word_perplexity"}]},
    ),
}


def write_tasks(folder):
    for name, (rows, settings) in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        task = {"task": f"local_{name}", "test_split": "test", **source, **settings}
        (folder / f"{name}.yaml").write_text(json.dumps(task))


def run_harness(program, url, folder, batch):
    """Each task's answers, by document."""
    tokenizer = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt"])
    model = f"model={REAL_MODEL},base_url={url}/v1/completions,tokenizer={tokenizer}"
    command = [program, "--model", "local-completions", "--model_args", model, "--log_samples"]
    command += ["--tasks", ",".join(f"local_{name}" for name in TASKS), "--include_path", folder]
    command += ["--batch_size", str(batch), "--output_path", folder]
    quiet = dict.fromkeys(["HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "DO_NOT_TRACK"], "1")
    subprocess.run(command, check=True, env=os.environ | quiet | {"HF_HOME": str(folder)})
    answers = {}
    for name in TASKS:
        [samples] = folder.rglob(f"samples_local_{name}_*.jsonl")
        rows = sorted(map(json.loads, samples.open()), key=lambda row: row["doc_id"])
        answers[name] = [row["filtered_resps"] for row in rows]
    return answers


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.evaluation", description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--batch", type=int, default=8)
    args = parser.parse_args()
    reference = json.loads(Path(__file__).with_name("reference.json").read_text())
    with BlockingEngine(f"{REAL_MODEL}:F16") as engine, tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder))
        with listening(create_app(engine._inner)) as url:
            answers = run_harness(args.program, url, Path(folder), args.batch)
    errors = [
        abs(float(answer[0]) - expected)
        for row, wanted in zip(answers["choices"], reference["choices"], strict=True)
        for answer, expected in zip(row, wanted, strict=True)
    ]
    text, expected = float(answers["text"][0][0]), reference["text"]
    print(f"{len(errors)} choices: the largest difference is {max(errors):.4f}.")
    print(f"The text: {text:.3f}, and {expected:.3f} by transformers.")
    return max(errors) < 0.1 and abs(text / expected - 1) < 0.002


if __name__ == "__main__":
    sys.exit(not main())
