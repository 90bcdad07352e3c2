"""What this process may use of the machine."""

from llamakv.host.cores import preemptions, usable_cores
from llamakv.host.memory import free_memory

__all__ = ["free_memory", "preemptions", "usable_cores"]
