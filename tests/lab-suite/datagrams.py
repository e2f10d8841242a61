"""UDP for the checksum tests.

Usage: datagrams.py echo
       datagrams.py ask ADDRESS plain|segments|options|unsummed SIZE
       datagrams.py spoil SOURCE DESTINATION
       datagrams.py list COUNT
"""

import os
import socket
import struct
import sys

PORT = 7003
UDP_SEGMENT = 103
SO_NO_CHECK = 11
SEGMENTS = 5


def bound():
    sock = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    sock.bind(("::", PORT))
    return sock


def echo():
    sock = bound()
    while True:
        sock.sendto(*sock.recvfrom(65536))


def ask(address, how, size):
    """Sends once, with no second try, and expects the same bytes back."""
    ipv6 = ":" in address
    sock = socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, socket.SOCK_DGRAM)
    sock.settimeout(30)
    parts = [os.urandom(int(size)) for _ in range(SEGMENTS if how == "segments" else 1)]
    if how == "segments":
        sock.setsockopt(socket.IPPROTO_UDP, UDP_SEGMENT, int(size))
    elif how == "unsummed":
        sock.setsockopt(socket.SOL_SOCKET, SO_NO_CHECK, 1)
    elif how == "options" and ipv6:
        sock.setsockopt(
            socket.IPPROTO_IPV6, socket.IPV6_DSTOPTS, bytes([0, 0, 1, 4, 0, 0, 0, 0])
        )
    elif how == "options":
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, bytes([1, 1, 1, 0]))
    sock.sendto(b"".join(parts), (address, PORT))
    if sorted(sock.recv(65536) for _ in parts) != sorted(parts):
        sys.exit("the echo differs")


def spoil(source, destination):
    """Sends datagrams 0 to 8 of one flow, of which 4 changes after it has been summed."""
    sock = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP)
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    for number in range(9):
        payload = bytearray([number] * 1000)
        header = struct.pack("!3H", PORT, PORT, 8 + len(payload))
        summed = addresses + struct.pack("!2H", socket.IPPROTO_UDP, 8 + len(payload))
        checksum = 0xFFFF - int.from_bytes(summed + header + payload, "big") % 0xFFFF
        payload[-1] ^= number == 4
        sock.sendto(header + struct.pack("!H", checksum) + payload, (destination, 0))


def show(count):
    sock = bound()
    sock.settimeout(60)
    print(*(sock.recv(65536)[0] for _ in range(int(count))))


{"echo": echo, "ask": ask, "spoil": spoil, "list": show}[sys.argv[1]](*sys.argv[2:])
