"""The README's plot. Races note their figures as they finish, and `--plot` draws the latest."""

import json

from benchmarks.sdist import CACHE, ROOT

PLOT = ROOT / "docs" / "headline.svg"
_NOTES = CACHE / "headline.json"
_LABELS = {
    "Cold prefill": "Reading a new 3,000-token prompt",
    "Generating, shallow": "Generating, with no context",
    "Generating, deep": "Generating, 3,000 tokens deep",
    "First token of a turn": "First token of a turn, 2,000 deep",
    "Eight callers, one new system prompt": "Eight callers on one new system prompt",
    "Editing code": "Editing code, with speculation",
    "Extractions": "200 extractions to a schema",
    "One object": "One JSON object with long keys",
}


def note(title: str, lead: float) -> None:
    """`lead` is the fastest peer's time over ours."""
    if title in _LABELS:
        _NOTES.write_text(json.dumps(_noted() | {title: lead}))


def _noted() -> dict[str, float]:
    return dict(json.loads(_NOTES.read_text())) if _NOTES.exists() else {}


def draw() -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    leads = {label: _noted()[title] for title, label in _LABELS.items() if title in _noted()}
    with rc_context({"svg.fonttype": "none", "font.size": 10, "svg.hashsalt": "llamakv"}):
        figure = Figure((7.5, 0.6 + 0.3 * len(leads)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(list(leads), list(leads.values()), color="#3b6ea5")
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.axvline(1, color="#bbbbbb")
        axes.set_xticks([1], ["the faster of llama-server and llama_cpp.Llama"], ha="left")
        axes.set(ylim=(len(leads) - 0.5, -0.5))
        axes.margins(x=0.1)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(PLOT, metadata={"Date": None})
