"""Read messages that are typed, with line editing and the arrow keys' history."""

import contextlib
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.output import create_output


def typed_messages() -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C discards the line being typed."""
    # With stdout redirected to a file, the prompt goes to stderr.
    session: PromptSession[str] = PromptSession(
        "> ", history=InMemoryHistory(), output=create_output(always_prefer_tty=True)
    )
    with contextlib.suppress(EOFError):
        while True:
            try:
                message = session.prompt(handle_sigint=False)
            except KeyboardInterrupt:
                continue
            yield message
