"""Read messages that are typed, with line editing and the arrow keys' history."""

import contextlib
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from llamakv.cli.chat_input import is_open


def typed_messages() -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C discards the message being typed."""
    keys = KeyBindings()
    keys.add("enter")(_send_unless_quoted)
    keys.add("escape", "enter")(_new_line)
    # With stdout redirected to a file, the prompt goes to stderr.
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        history=InMemoryHistory(),
        output=create_output(always_prefer_tty=True),
    )
    with contextlib.suppress(EOFError):
        while True:
            try:
                message = session.prompt(handle_sigint=False)
            except KeyboardInterrupt:
                continue
            yield message


def _send_unless_quoted(event: KeyPressEvent) -> None:
    if is_open(event.current_buffer.text):
        _new_line(event)
    else:
        event.current_buffer.validate_and_handle()


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.newline(copy_margin=False)
