"""Traffic for the tests of flows.

Usage: flows.py request ADDRESS OUTSTANDING
       flows.py overtake ADDRESS HOLD_FILE
"""

import contextlib
import json
import pathlib
import socket
import struct
import sys

ECHO_PORT = 7003
FLOOD_PORT = 7004
OTHER_PORT = 7005


def request(address, outstanding):
    """Keeps so many requests under way, to the echo of datagrams.py."""
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.settimeout(2)
    while True:
        for _ in range(int(outstanding)):
            sock.sendto(b"x", (address, ECHO_PORT))
        with contextlib.suppress(TimeoutError):
            while sock.recv(1):
                sock.sendto(b"x", (address, ECHO_PORT))


def overtake(address, hold_file):
    """Fills a queue of the TAP while the adapter sends nothing, and then sends other packets.

    It prints how many frames of the flood went out ahead of each, by the lab's capture.
    """
    hold = pathlib.Path(hold_file)
    capture = hold.parent.parent / "capture"
    capture.write_text("1")
    hold.write_text("1")
    flood, was_slowed = socket.socket(type=socket.SOCK_DGRAM), 0
    flood.bind(("", FLOOD_PORT))
    flood.setblocking(False)
    try:
        for _ in range(300):
            flood.sendto(b"F" * 30000, (address, FLOOD_PORT))
    except BlockingIOError:
        was_slowed = 1

    marks = [b"udp number %d" % number for number in range(10, 50)]
    for number, mark in enumerate(marks):
        sock = socket.socket(type=socket.SOCK_DGRAM)
        sock.bind(("", OTHER_PORT + number))
        sock.sendto(mark, (address, OTHER_PORT))
    tcp = socket.socket()
    tcp.setblocking(False)
    tcp.bind(("", OTHER_PORT))
    tcp.connect_ex((address, FLOOD_PORT))
    icmp = socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_ICMP)
    icmp.sendto(b"\0" * 8 + b"an icmp packet", (address, 0))
    hold.write_text("0")

    syn = socket.inet_aton(address) + struct.pack("!2H", OTHER_PORT, FLOOD_PORT)
    while (packets := capture.with_suffix(".pcap").read_bytes()).count(
        b"F" * 1500
    ) < 1200:
        pass

    def ahead_of(mark):
        return packets.partition(mark)[0].count(b"F" * 1500)

    udp = [ahead_of(mark) for mark in marks]
    others = {"icmp": ahead_of(b"an icmp packet"), "tcp": ahead_of(syn), "udp": udp}
    print(json.dumps(others | {"was_slowed": was_slowed}))


{"request": request, "overtake": overtake}[sys.argv[1]](*sys.argv[2:])
