"""Figures that are no race, as Markdown."""


def verdicts(title: str, checks: dict[str, bool]) -> bool:
    """Print each figure with whether its target was met."""
    print(f"### {title}\n")
    for line, met in checks.items():
        print(f"- {line}: {'met' if met else 'MISSED'}")
    print(flush=True)
    return all(checks.values())
