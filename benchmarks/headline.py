"""The README's plot. Races note their figures as they finish, and `--plot` draws the latest."""

import json

from benchmarks.sdist import CACHE, ROOT

PLOT = ROOT / "docs" / "headline.svg"
_NOTES = CACHE / "headline.json"
_SHAPES = {
    "dense-q4_k_m": "Llama 3.2 1B",
    "experts-q4_k_m": "Qwen3-30B-A3B, 8 layers",
    "hybrid-q4_k_m": "Qwen3.5-0.8B",
}
_WORKLOADS = ("prefill", "a turn", "one stream", "eight callers")
_LABELS = {
    f"{shape}: {workload}": f"{model}: {workload}"
    for shape, model in _SHAPES.items()
    for workload in _WORKLOADS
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
        axes.set_xticks([1], ["the fastest peer"], ha="left")
        axes.set(ylim=(len(leads) - 0.5, -0.5))
        axes.margins(x=0.1)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(PLOT, metadata={"Date": None})
