"""A race's results as Markdown."""

from benchmarks.races import Entry, Race
from benchmarks.track import Results, median


def describe(race: Race, results: Results, waiver: str = "") -> tuple[str, bool]:
    """A table of each column's best entry, and whether every target was met.

    A `waiver` says why the race passes whatever its leads are.
    """
    best: dict[str, Entry] = {}
    for entry in sorted(results, key=lambda entry: median(results[entry])):
        best.setdefault(entry.column, entry)
    ours = median(results[race.ours])
    lines = [
        f"### {race.title}\n",
        "| Side | Median s | Range | Prompt tokens computed | llamakv's lead | Flags |",
        "|---|---|---|---|---|---|",
    ]
    for column, entry in best.items():
        samples = results[entry]
        seconds = [sample.seconds for sample in samples]
        lines.append(
            f"| {column} | {median(samples):.3g} | {min(seconds):.3g}-{max(seconds):.3g} "
            f"| {max(sample.computed for sample in samples)} | {median(samples) / ours:.2f}x "
            f"| `{entry.flags or 'none'}` |"
        )
    lines.append("")
    all_met = True
    for columns, target in race.targets.items():
        if times := [median(results[best[column]]) for column in columns if column in best]:
            lead = min(times) / ours
            all_met &= lead >= target or bool(waiver)
            verdict = "met" if lead >= target else waiver or "MISSED"
            lines.append(f"- {lead:.2f}x {' or '.join(columns)}; target {target:.3g}x: {verdict}")
    return "\n".join(lines) + "\n", all_met
