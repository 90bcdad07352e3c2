"""No error at a terminal or over HTTP advises Python."""

import ast
import re
from pathlib import Path

import pytest

import llamakv
from llamakv import EngineConfig
from llamakv.core.audience import reworded

ROOT = Path(llamakv.__file__).parent
BELOW_THE_API = ("worker", "prompt", "output", "cache", "models", "native", "host")
PYTHON = re.compile(
    r"(?<![\w.-])[a-z_]+=|\w\(\)|Engine\b|in Python|pathlib|new engine|\b(True|False)\b"
    + "".join(rf"|(?<![\w-]){name}\b" for name in EngineConfig.model_fields if "_" in name)
)
ONLY_PYTHON_MEETS = (
    "The engine is not open yet",
    "This engine was opened before the process forked",
    "attention(last=",
)


def sentences(path):
    """Each text in a module that is no docstring, with X for what is filled in."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    inner = {node.value for node in nodes if isinstance(node, ast.Expr)}
    inner |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        if node not in inner and isinstance(node, ast.JoinedStr | ast.Constant):
            text = "".join(str(p.value) if isinstance(p, ast.Constant) else "X" for p in parts)
            if re.search(r"(?<!\S)[A-Za-z][a-z]+ [a-z]+", text) and not re.search(
                "SELECT|SET ", text
            ):
                yield text


def test_every_message_from_below_the_api_is_reworded():
    paths = [path for folder in BELOW_THE_API for path in (ROOT / folder).rglob("*.py")]
    for_python = [text for path in paths for text in sentences(path) if PYTHON.search(text)]
    assert len(for_python) > 40
    said = [reworded(text, audience) for text in for_python for audience in ("terminal", "http")]
    left = [text for text in said if PYTHON.search(text) and not text.startswith(ONLY_PYTHON_MEETS)]
    assert left == [], "Reword these, or give them a phrase in llamakv/core/audience.py."


def test_an_overflow_names_a_fix_for_python_and_another_over_http(open_engine):
    engine, prompt = open_engine(n_ctx=256, trial_run=False), "x" * 300
    with pytest.raises(llamakv.ContextOverflowError, match=r"overflow=DropMiddle\(\)"):
        engine.complete(prompt).result()
    with engine.http_client() as http:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1}
        for path in ("chat/completions", "messages"):
            said = http.post(f"http://llamakv/v1/{path}", json=body).json()["error"]["message"]
            assert said.endswith("--n-ctx is 256. Raise --n-ctx, or shorten the prompt.")


@pytest.mark.parametrize(
    ("message", "at_terminal", "over_http"),
    [
        (
            "n_ctx is 1,024. Raise n_ctx, shorten it, or in Python pass overflow=DropMiddle().",
            "--n-ctx is 1,024. Raise --n-ctx, or shorten it.",
            None,
        ),
        (
            "Raise max_tokens or n_ctx, or pass suffix=.",
            "Raise --max-tokens or --n-ctx, or pass suffix.",
            "Raise max_tokens or --n-ctx, or pass suffix.",
        ),
        (
            "Pass Engine(..., chat_template=...) or --chat-template, or use complete().",
            "Pass --chat-template.",
            "Pass --chat-template, or use /v1/completions.",
        ),
        (
            "With n_ctx=4,096, swa_full=False and kv_type='q8_0', pass projector=False.",
            "With --n-ctx 4,096, --no-swa-full and --kv-type q8_0, pass --projector none.",
            None,
        ),
        ("The model's /m/n_ctx, n_ctx.gguf, 'n_ctx=1' and x?a=&n=2 are the user's.", None, None),
    ],
)
def test_options_become_flags_and_the_users_text_stays(message, at_terminal, over_http):
    assert reworded(message, "terminal") == (at_terminal or message)
    assert reworded(message, "http") == (over_http or at_terminal or message)
