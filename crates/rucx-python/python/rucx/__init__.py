"""Fast communication between processes, over shared memory, TCP and RDMA.

This is the asyncio API. `rucx.blocking` has the same calls for scripts and threads.
"""

from rucx._asyncio import Connection, Listener, accept, address, connect, counters, listen
from rucx._common import Region, configure
from rucx._native import VERSION
from rucx._types import Buffer, Message, Probed

__version__: str = VERSION
__all__ = [
    "Buffer",
    "Connection",
    "Listener",
    "Message",
    "Probed",
    "Region",
    "accept",
    "address",
    "configure",
    "connect",
    "counters",
    "listen",
]
