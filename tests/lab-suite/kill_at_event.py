"""Kills a process at the first netlink event of a kind: kill_at_event.py EVENT PID.

EVENT is link:NAME for any news of a link whose name starts so, down:NAME, address or route.
"""

import os
import signal
import socket
import struct
import sys

LINKS, IPV4_ADDRESSES, IPV4_ROUTES = 0x1, 0x10, 0x40
NEW_LINK, NEW_ADDRESS, NEW_ROUTE = 16, 20, 24
IFF_UP, MAIN_TABLE = 1, 254

kind, _, name = sys.argv[1].partition(":")


def matches(message):
    (message_type,) = struct.unpack_from("H", message, 4)
    if message_type == NEW_LINK and kind in ("link", "down"):
        # The name is the first attribute.
        (flags,) = struct.unpack_from("I", message, 24)
        return message[36:].startswith(name.encode()) and not (
            kind == "down" and flags & IFF_UP
        )
    if message_type == NEW_ROUTE:
        return (
            kind == "route"
            and message[17] == 24
            and message[20] == MAIN_TABLE
            and b"\x0a\x09" in message
        )
    return message_type == NEW_ADDRESS and kind == "address"


events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
events.bind((0, LINKS | IPV4_ADDRESSES | IPV4_ROUTES))
# It must get the processor ahead of the daemon.
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
print("watching", flush=True)
while not matches(events.recv(65536)):
    pass
os.kill(int(sys.argv[2]), signal.SIGKILL)
