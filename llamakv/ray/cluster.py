"""A Ray cluster on this machine alone, which neither listens to the network nor calls out."""

import contextlib
import ipaddress
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
"""To be set before Ray is imported. The first makes it use loopback, on Linux too."""


@contextlib.contextmanager
def private_cluster(cpus: int) -> Iterator[None]:
    import ray

    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="llamakv-") as folder:
        # Even with usage statistics off, Ray asks cloud metadata services where it runs, unless
        # its home folder has this file. The replicas get the real home, which has the models.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=folder, PYTHONUSERBASE=site.getuserbase())
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # Or each would look in its home.
        try:
            ray.init(
                "local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=512 << 20,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": {"HOME": home}},
            )
            os.environ["HOME"] = home
            yield
        finally:
            ray.shutdown()
            os.environ["HOME"] = home


def stay_on_loopback() -> None:
    """Serve opens a gRPC port for each replica on every interface, even in a loopback cluster."""
    import ray
    from ray.serve._private import replica

    address = ipaddress.ip_address(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
    if address.is_loopback:
        own = f"[{address}]:0" if address.version == 6 else f"{address}:0"
        add_port = vars(replica)["add_port_to_grpc_server"]
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, own)
