"""Real faults, at a moment of the test's choosing."""

import contextlib
import itertools
import resource
import sys
import warnings


def interrupted(work, moment):
    """Do some work, with Ctrl-C at one of the points where Python looks for signals.

    Returns False if the work had fewer points.
    """
    points, reached = itertools.count(), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(points) == moment:
            reached.append(True)
            raise KeyboardInterrupt

    usual = sys.unraisablehook  # In a finalizer, Python only prints the interrupt.
    sys.unraisablehook = lambda lost: lost.exc_type is KeyboardInterrupt or usual(lost)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        try:
            sys.setprofile(profile)
            work()
            sys.setprofile(None)
        except KeyboardInterrupt:
            if not reached:
                raise
        finally:
            sys.setprofile(None)
            sys.unraisablehook = usual
    return bool(reached)


@contextlib.contextmanager
def full_disk():
    """Meanwhile no file of this process can be written to, however much is deleted."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
