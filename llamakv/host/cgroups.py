"""Find the control groups that limit this process, on Linux."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def folders(controller: str, root: Path) -> Iterator[Path]:
    """Those of this process's group and of each of its ancestors, in cgroup v1 and v2."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A container may see the host's name for its group, yet have that group mounted as the
        # root. Walking up to the root covers this too.
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            for mount in {controllers, controller} if controllers else {""}:
                yield root / "sys/fs/cgroup" / mount / level


def read(path: Path) -> str:
    """Empty if the system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
