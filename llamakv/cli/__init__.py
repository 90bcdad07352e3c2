"""The `llamakv` command: run it, and turn whatever ends it into an exit status."""

import contextlib
import faulthandler
import importlib
import signal

from llamakv.cli import streams
from llamakv.cli.log import shown_warnings
from llamakv.cli.usage import UsageError, run
from llamakv.core.errors import LlamaKVError

__all__ = ["main"]


def main(module: str = "llamakv.cli.commands") -> int:
    """Run the module's `app`. 130 and 141 are what shells report for SIGINT and SIGPIPE."""
    streams.prepare()
    # Native code that crashes despite its trial is named, with the signal and the call.
    with contextlib.suppress(OSError, ValueError):  # A replaced stderr may have no descriptor.
        faulthandler.enable(all_threads=False)
    try:
        # Imported here, so that a Ctrl-C during the import is handled too.
        return run(importlib.import_module(module).app)
    except KeyboardInterrupt:
        # Exit still waits for the worker. Another Ctrl-C ends that wait without a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        return 130
    except BrokenPipeError:
        streams.abandon_stdout()
        return 141
    except UsageError as error:
        streams.report(str(error))
        return 2
    except LlamaKVError as error:
        if str(error) not in shown_warnings:
            streams.report(str(error))
        return 1
    except OSError as error:
        streams.abandon_stdout()
        streams.report(f"Input or output failed: {error}.")
        return 1
