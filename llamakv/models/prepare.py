"""The child process that downloads and converts. `child.py` starts it and has the protocol."""

import _thread
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor, Progress
from llamakv.models.check import check_gguf
from llamakv.models.choice import choose_drafter, choose_gguf, choose_projector
from llamakv.models.convert import Conversion, check_architecture
from llamakv.models.hub import Repository
from llamakv.models.names import HubName
from llamakv.models.sources import description_files

_CLEANUP_SECONDS = 5


def prepare_folder(folder: Path, quant: str | None, monitor: LoadMonitor) -> Path:
    """Convert the safetensors model in `folder`."""
    folder = folder.resolve()
    return Conversion(str(folder), folder, quant).run(str(folder), folder.name, monitor)


def prepare_repository(
    name: HubName, refresh: bool, monitor: LoadMonitor, projector: bool = True
) -> Path:
    """Download the GGUF that `name` means, or download its safetensors and convert them."""
    repository = Repository(name, allow_stale=not refresh)
    with repository.explaining_gaps():
        shards = choose_gguf(name.repo, repository.files, name.quant, complete=repository.online)
    if shards:
        choosers = [choose_drafter, *([choose_projector] if projector else [])]
        companions = (choose(repository.files, shards[0]) for choose in choosers)
        names = [*shards, *filter(None, companions)]
        return check_gguf(repository.download(names, monitor) / shards[0])

    # Whatever can be refused is refused before the weights are fetched.
    check_architecture(name.repo, repository.download(["config.json"]))
    folder = repository.download(description_files(repository.files))
    with repository.explaining_gaps():
        conversion = Conversion(name.repo, folder, name.quant)
    repository.download(conversion.weight_files, monitor)
    return conversion.run(f"{name.repo}@{name.revision}", name.repo.partition("/")[2], monitor)


def _send(*message: object) -> None:
    # One write, on a line of its own: libraries print to the same pipe.
    os.write(1, f"\n{json.dumps(message)}\n".encode())


def _report(progress: Progress) -> None:
    _send("progress", progress.stage, progress.current, progress.total)


def _interrupt_when_told() -> None:
    os.read(0, 1)
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:
        # A real signal also ends a blocking call, and is what hf-xet listens for.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    time.sleep(_CLEANUP_SECONDS)
    os._exit(1)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The parent may be ignoring it.
    threading.Thread(target=_interrupt_when_told, daemon=True).start()
    os.write(1, b"\n")
    kind, source, quant, *rest = json.loads(sys.argv[1])
    monitor = LoadMonitor(source, _report)
    try:
        if kind == "folder":
            path = prepare_folder(Path(source), quant, monitor)
        else:
            revision, refresh, projector = rest
            path = prepare_repository(HubName(source, quant, revision), refresh, monitor, projector)
    except ModelError as error:
        traceback.print_exc()
        _send("error", error.stage, str(error))
    else:
        _send("done", str(path))


if __name__ == "__main__":
    status = 1
    try:
        _main()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)  # Native threads may still be quantizing or downloading.
