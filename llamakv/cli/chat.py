"""A conversation: take a message, show the reply, keep both."""

import re
import signal
import sys

import llamakv
from llamakv.cli import stdin, streams
from llamakv.cli.summary import turn_summary, why_cut_off
from llamakv.core.errors import ContextOverflowError

_KEYS = "Ctrl-C stops a reply, /reset starts over, Ctrl-D or /exit leaves."


class _Chat:
    def __init__(self, engine: "llamakv.BlockingEngine") -> None:
        self.history = engine.conversation()
        self._engine = engine
        self._reply: llamakv.BlockingReply | None = None
        self._stopped = False

    def stop_reply(self, *_: object) -> None:
        """A signal handler: KeyboardInterrupt could land between showing a piece and keeping it."""
        self._stopped = True
        if self._reply is not None:
            self._reply.cancel()

    def send(self, text: str) -> None:
        shown = 0
        self._stopped = False
        self._reply = reply = self.history.send(text)
        with reply:
            try:
                for piece in reply:
                    if self._stopped:
                        break
                    streams.write(piece)
                    shown += len(piece)
            finally:
                streams.write("\n")
        result = reply.result()

        if self._stopped and not shown:
            self.history.rewind()
            streams.note("Stopped before the reply began. The message was not kept.")
            return
        if self._stopped:
            reply.truncate(shown)
        streams.note(turn_summary(result) + (", stopped" if self._stopped else ""))
        if reason := why_cut_off(result, self._engine.config):
            streams.note(reason)


def converse(engine: "llamakv.BlockingEngine") -> int:
    """Returns the exit status: a script must learn that one of its messages got no reply."""
    chat = _Chat(engine)
    if typed := sys.stdin.isatty():
        from llamakv.cli.keyboard import typed_messages

        signal.signal(signal.SIGINT, chat.stop_reply)
        streams.note(_KEYS)

    refused = False
    for line in typed_messages() if typed else stdin.read_lines():
        word = line.strip()
        if word == "/exit":
            break
        if word == "/reset":
            chat.history.reset()
            streams.note("The conversation is empty again.")
        elif typed and re.fullmatch(r"/[a-z?]+", word):
            streams.note(f"{word} is not a command. {_KEYS}")
        elif word:
            try:
                chat.send(line)
            except ContextOverflowError as error:
                refused = True
                advice = " The conversation is kept: send less, or start over with /reset."
                begun = any(message["role"] == "user" for message in chat.history.messages)
                streams.report(f"The message was not sent. {error}{advice * begun}")
    return 1 if refused and not typed else 0
