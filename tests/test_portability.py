"""The library calls nothing that Windows or macOS lacks, unless it has asked where it runs."""

import ast
from pathlib import Path

import pytest

LIBRARY = Path(__file__).parent.parent / "llamakv"
MODULES = {"fcntl", "termios", "tty", "pty", "pwd", "grp", "resource", "syslog", "uvloop"}
NAMES = {
    "os": "fork forkpty register_at_fork getuid geteuid getgid getpgid setsid killpg chown fchown "
    "fchmod pread pwrite preadv pwritev readv writev fdatasync statvfs uname mkfifo pipe2 nice "
    "sync sysconf getloadavg sched_getaffinity sched_setaffinity sched_yield posix_fadvise "
    "posix_fallocate sendfile memfd_create set_blocking O_DIRECTORY O_NOFOLLOW O_CLOEXEC "
    "O_NONBLOCK O_DIRECT O_SYNC O_TMPFILE",
    "signal": "SIGKILL SIGHUP SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGWINCH SIGCHLD alarm "
    "setitimer pthread_kill pthread_sigmask",
    "mmap": "MADV_DONTNEED MADV_HUGEPAGE MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS PROT_READ",
    "select": "poll epoll kqueue",
    "socket": "AF_UNIX SO_REUSEPORT",
    "time": "clock_gettime tzset",
}


def asks_where_it_runs(node):
    test = ast.unparse(node.test) if isinstance(node, ast.If | ast.IfExp) else ""
    return any(question in test for question in ("sys.platform", "os.name", "hasattr("))


def is_unix_only(node):
    match node:
        case ast.Import(names):
            return any(alias.name in MODULES for alias in names)
        case ast.ImportFrom(module, names):
            return module in MODULES or any(a.name in NAMES.get(module, "").split() for a in names)
        case ast.Attribute(ast.Name(module), name):
            return name in NAMES.get(module, "").split() or name == "add_signal_handler"
    return isinstance(node, ast.Call) and ast.unparse(node) == "ctypes.CDLL(None)"


def unguarded(node):
    """The lines of such calls that no platform check surrounds, or leaves before."""
    if is_unix_only(node):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        if not asks_where_it_runs(child):
            yield from unguarded(child)
        elif isinstance(child, ast.If) and isinstance(child.body[-1], ast.Return | ast.Raise):
            return


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("import fcntl\nos.pread(1, 2, 3)\nfrom os import fork", [1, 2, 3]),
        ("if sys.platform == 'linux':\n    os.fork()\nos.fork()", [3]),
        ("def f():\n    if sys.platform != 'linux':\n        return\n    os.fork()", []),
    ],
)
def test_the_audit_sees_what_it_should(source, lines):
    assert list(unguarded(ast.parse(source))) == lines


def test_every_unix_only_call_is_guarded():
    found = [
        f"{path.relative_to(LIBRARY)}:{line}"
        for path in LIBRARY.rglob("*.py")
        for line in unguarded(ast.parse(path.read_bytes()))
    ]
    assert found == []
