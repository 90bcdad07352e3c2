"""Every route is served both with and without `/v1`, since clients differ on who adds it."""

_VERSION = "/v1"


def unversioned(path: str) -> str:
    return path.removeprefix(_VERSION) if path.startswith(f"{_VERSION}/") else path


def spellings(path: str) -> tuple[str, ...]:
    """The page is the exception, because its own requests are relative to its address."""
    return (path,) if path == "/" else (_VERSION + unversioned(path), unversioned(path))
