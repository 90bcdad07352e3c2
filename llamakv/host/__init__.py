"""What this process may use of the machine."""

from llamakv.host.cores import usable_cores
from llamakv.host.memory import free_memory

__all__ = ["free_memory", "usable_cores"]
