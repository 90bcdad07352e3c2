"""A conversation: take a message or a command, show the reply, keep both."""

import difflib
import signal
import sys

import llamakv
from llamakv.cli import stdin, streams
from llamakv.cli.chat_input import QUOTES, command_in, joined, unquoted
from llamakv.cli.summary import turn_summary, why_cut_off
from llamakv.core.errors import (
    ContextOverflowError,
    InvalidRequestError,
    OutputError,
    RequestTimeoutError,
    StorageError,
)

_GREETING = "/help lists the commands. Ctrl-C stops a reply, and Ctrl-D or /bye leaves."
_HELP = f"""\
/system TEXT  Set the system message. Alone it shows it, and "" removes it.
/save FILE    Save the conversation, with its cache.
/load FILE    Go on with a saved conversation, in place of this one.
/reset        Start over, with the same system message.
/bye          Leave. So do /exit and Ctrl-D.
/help         Show this.

For several lines, paste them, press Alt-Enter, or put {QUOTES} before and after.
Ctrl-C stops a reply, or discards what you have typed. Up brings back a message."""
_COMMANDS = ("/system", "/save", "/load", "/reset", "/bye", "/help")
_ALIASES = {"/exit": "/bye", "/quit": "/bye", "/clear": "/reset", "/?": "/help"}
_RECAP_CHARACTERS = 200
_ERRORS_OF_ONE_TURN = (ContextOverflowError, OutputError, RequestTimeoutError)


class _Chat:
    def __init__(self, engine: "llamakv.BlockingEngine") -> None:
        self._history = engine.conversation()
        self._engine = engine
        self._reply: llamakv.BlockingReply | None = None
        self._stopped = False

    def stop_reply(self, *_: object) -> None:
        """A signal handler: KeyboardInterrupt could land between showing a piece and keeping it."""
        self._stopped = True
        if self._reply is not None:
            self._reply.cancel()

    def send(self, text: str) -> None:
        try:
            self._answer(text)
        except ContextOverflowError as error:
            advice = " The conversation is kept: send less, or start over with /reset."
            begun = any(message["role"] == "user" for message in self._history.messages)
            message = f"The message was not sent. {error}{advice * begun}"
            raise ContextOverflowError(message) from None

    def run(self, command: str, argument: str) -> None:
        match command:
            case "/help":
                streams.note(_HELP)
            case "/reset" if argument:
                raise InvalidRequestError("/reset takes no text. The conversation is kept.")
            case "/reset":
                self._history.reset()
                streams.note("The conversation is empty again.")
            case "/system":
                self._system(argument)
            case "/save":
                streams.note(f"Saved to {self._history.save(_file(command, argument))}")
            case "/load":
                self._load(_file(command, argument))
            case _:
                close = difflib.get_close_matches(command, _COMMANDS, n=1, cutoff=0.7)
                hint = f"Did you mean {close[0]}?" if close else "/help lists them."
                raise InvalidRequestError(
                    f"{command:.40} is not a command, and was not sent. {hint} "
                    f"To send it as a message, put {QUOTES} before and after."
                )

    def _answer(self, text: str) -> None:
        shown = 0
        self._stopped = False
        self._reply = reply = self._history.send(text)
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
            self._history.rewind()
            streams.note("Stopped before the reply began. The message was not kept.")
            return
        if self._stopped:
            reply.truncate(shown)
        streams.note(turn_summary(result) + (", stopped" if self._stopped else ""))
        if reason := why_cut_off(result, self._engine.config, "Start over with /reset"):
            streams.note(reason)

    def _system(self, argument: str) -> None:
        messages = self._history.messages
        has_one = bool(messages) and messages[0]["role"] in ("system", "developer")
        if not argument:
            streams.note(str(messages[0]["content"]) if has_one else "There is no system message.")
            return
        text = "" if argument in ('""', "''") else unquoted(argument)
        new = [{"role": "system", "content": text}] if text.strip() else []
        self._history.messages = [*new, *messages[has_one:]]
        streams.note(f"The system message is {'set' if new else 'removed'}.")

    def _load(self, path: str) -> None:
        self._history = self._engine.load_conversation(path)
        messages = self._history.messages
        streams.note(f"Loaded {len(messages):,} message{'s' * (len(messages) != 1)} from {path}")
        for message in messages[-2:]:
            if isinstance(content := message.get("content"), str):
                line = " ".join(content.split())
                more = "..." * (len(line) > _RECAP_CHARACTERS)
                streams.note(f"{message['role']}: {line[:_RECAP_CHARACTERS]}{more}")


def converse(engine: "llamakv.BlockingEngine") -> int:
    """Returns the exit status: a script must learn that one of its lines was refused."""
    chat = _Chat(engine)
    if typed := sys.stdin.isatty():
        from llamakv.cli.keyboard import typed_messages

        signal.signal(signal.SIGINT, chat.stop_reply)
        streams.note(_GREETING)

    refused = False
    for text in typed_messages() if typed else joined(stdin.read_lines()):
        command, argument = command_in(text) or ("", "")
        command = _ALIASES.get(command, command)
        if command == "/bye":
            break
        try:
            if command:
                chat.run(command, argument)
            elif (message := unquoted(text)).strip():
                chat.send(message)
        except (InvalidRequestError, StorageError, *_ERRORS_OF_ONE_TURN) as error:
            if not (typed or command or isinstance(error, _ERRORS_OF_ONE_TURN)):
                raise  # Each later line would fail in the same way.
            refused = True
            streams.report(str(error))
    return 1 if refused and not typed else 0


def _file(command: str, argument: str) -> str:
    """A file that is dragged into a terminal comes in quotes."""
    if argument[:1] in ("'", '"') and argument.endswith(argument[0]):
        argument = argument[1:-1]
    if not argument:
        raise InvalidRequestError(f"{command} needs a file, as in: {command} trip.llamakv")
    return argument
