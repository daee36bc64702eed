"""Fast communication between processes, over shared memory, TCP and RDMA.

This is the asyncio API. `rucx.blocking` has the same calls for scripts and threads.
"""

from rucx._asyncio import Connection, Listener, connect, counters, listen
from rucx._common import Region
from rucx._native import VERSION

__version__: str = VERSION
__all__ = ["Connection", "Listener", "Region", "connect", "counters", "listen"]
