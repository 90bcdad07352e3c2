"""Show the library's log on stderr."""

import logging

from llamakv.cli import streams

shown_warnings: set[str] = set()
"""A broken chat template is a warning at load, and then an error in the same words."""


class _Everything(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            streams.note(line)


class _OwnWarnings(logging.Handler):
    """Errors also arrive as exceptions, and llama.cpp warns about much that is normal."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and record.name != "llamakv.llama_cpp":
            shown_warnings.add(record.getMessage())
            streams.report(record.getMessage())


def show_log(verbose: bool) -> None:
    logger = logging.getLogger("llamakv")
    if not verbose:
        logger.addHandler(_OwnWarnings())
        return
    handler = _Everything()
    handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    # At DEBUG llama.cpp prints a line for every tensor and special token.
    logging.getLogger("llamakv.llama_cpp").setLevel(logging.INFO)
