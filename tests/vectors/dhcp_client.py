"""The RFC 4390 client of dhcp.pcap. Its argument is the port's GUID."""

import socket
import struct
import sys

client_id = bytes.fromhex("ff0000000100030020" + sys.argv[1][2:])  # IAID, DUID-LL
s = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
s.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ib0")
s.bind(("", 68))
s.settimeout(10)


def exchange(kind, options=b""):
    # RFC 4390: htype 32, hlen 0, empty chaddr, broadcast flag, client identifier.
    header = struct.pack("!4BIHH", 1, 32, 0, 0, 0x1B0D4390, 0, 0x8000).ljust(236, b"\0")
    options = (
        bytes([99, 130, 83, 99, 53, 1, kind, 61, len(client_id)]) + client_id + options
    )
    s.sendto((header + options + b"\xff").ljust(300, b"\0"), ("255.255.255.255", 67))
    return s.recv(1500)


offer = exchange(1)
exchange(3, b"\x32\x04" + offer[16:20] + b"\x36\x04" + socket.inet_aton("10.0.0.1"))
