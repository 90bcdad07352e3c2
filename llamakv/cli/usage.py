"""Read a command line, and say what is wrong with it."""

from importlib.metadata import version
from typing import TYPE_CHECKING

from llamakv.core.errors import LlamaKVError

if TYPE_CHECKING:
    from cyclopts import App


class UsageError(LlamaKVError):
    """An argument or a flag is missing, unknown or out of range."""


def make_app(name: str, about: str | None = None) -> "App":
    from cyclopts import App, Group

    return App(
        name=name,
        help=about,
        help_format="plaintext",
        version=lambda: version("llamakv"),
        group_arguments=Group("Arguments", sort_key=-1),
        group_parameters=Group("Options", sort_key=0),
    )


def run(app: "App") -> int:
    from cyclopts import CycloptsError, UnusedCliTokensError

    try:
        command, bound, _ = app.parse_args(print_error=False, exit_on_error=False)
    except UnusedCliTokensError:
        raise UsageError(
            "Too many arguments. Put quotes around text that has spaces, and flags last."
        ) from None
    except CycloptsError as error:
        raise UsageError(f"{str(error).strip()} See --help.") from None
    status: int | None = command(*bound.args, **bound.kwargs)
    return status or 0
