"""What this process may use of the machine."""

from llamakv.host.cores import CoreUse, core_use, idle_seconds, usable_cores
from llamakv.host.memory import free_memory

__all__ = ["CoreUse", "core_use", "free_memory", "idle_seconds", "usable_cores"]
