"""Keep an application up on a cluster, until Ctrl-C or SIGTERM."""

import signal
import time
from collections.abc import Callable

from ray import serve

from llamakv.core.errors import LlamaKVError


def serve_until_stopped(
    app: serve.Application, host: str, port: int, announce: Callable[[], None]
) -> None:
    # Ray's own handler would end the process before the replicas have drained.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = {"log_level": "WARNING"}
    serve.start(http_options={"host": host, "port": port}, logging_config=log)
    try:
        serve.run(app, name="llamakv", logging_config=log)
        announce()
        while True:
            time.sleep(3600)
    except RuntimeError as error:
        status = serve.status().applications.get("llamakv")
        engines = status.deployments.get("Replica") if status else None
        cause = ((engines and engines.message) or str(error)).strip().splitlines()[-1]
        raise LlamaKVError(f"The replicas did not start: {cause}") from None
    finally:
        serve.delete("llamakv")
