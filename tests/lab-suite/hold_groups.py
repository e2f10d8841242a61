"""hold_groups.py ADDRESS COUNT: joins so many IPv4 groups at that address, and waits."""

import ipaddress
import signal
import socket
import sys

FIRST = ipaddress.IPv4Address("239.1.0.1")
# A socket's memberships must fit in net.core.optmem_max.
PER_SOCKET = 250

local, count = socket.inet_aton(sys.argv[1]), int(sys.argv[2])
holders = []
for number in range(count):
    if number % PER_SOCKET == 0:
        holders.append(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
    request = (FIRST + number).packed + local
    holders[-1].setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
signal.pause()
