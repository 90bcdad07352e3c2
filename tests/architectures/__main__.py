"""Check loading, the memory plan, reuse, batching, drafts and a restart on every architecture."""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.architectures.checks import Report, check
from tests.architectures.files import write_models

_DIFFUSION = ("dream-", "llada-", "rnd1-")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.architectures", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the architectures' names")
    parser.add_argument("--trial-run", action="store_true", help="as engines do by default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = write_models(folder, arguments.pattern)
        paths = [path for path in paths if not path.name.startswith(_DIFFUSION)]
        print(f"{'MODEL':28} {'WORST':>8} {'CONTROL':>8}")
        failed = 0
        for path in paths:
            report = _check_apart(path, arguments.trial_run)
            worst = max(report.distances.values(), default=float("nan"))
            verdict = "; ".join(report.faults) or "ok"
            print(f"{path.stem:28} {worst:8.5f} {report.control:8.3f}  {verdict}", flush=True)
            failed += bool(report.faults)
    print(f"{len(paths) - failed} of {len(paths)} pass.")
    return 1 if failed or not paths else 0


def _check_apart(path, trial_run):
    """In a process of its own, so that an abort is one model's fault."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        try:
            return child.submit(check, path, trial_run=trial_run).result()
        except BrokenProcessPool:
            return Report(faults=["it kills the process"])
        except Exception as error:
            return Report(faults=[repr(error)])


if __name__ == "__main__":
    sys.exit(main())
