"""Guest 21 floods while the adapter sends nothing, and then the host and two guests send.

Usage: floods.py HCA_FOLDER FLOOD...

For each flood it prints the packet that waited longest, and how many of the flood's
frames went out ahead of it by the lab's capture, or null if it never went out.
"""

import contextlib
import ctypes
import itertools
import json
import os
import pathlib
import socket
import struct
import sys
import time

FRAMES = 2500
PEER = socket.inet_aton("10.0.0.1")
ICMP, TCP, UDP = 1, 6, 17
FILLER = b"a frame of the flood"
# Nobody has these addresses.
ABSENT = (f"10.0.0.{number}" for number in itertools.count(100))
ASKED = socket.inet_aton("10.0.0.99")


def header(protocol, length, source, fragment):
    fields = (0x45, 0, 20 + length, os.urandom(2), fragment, 64, protocol)
    return struct.pack("!2BH2sH2B2x", *fields) + source + PEER


class Station:
    """Writes frames to the interface of a namespace."""

    def __init__(self, number):
        with open(f"/run/netns/host{number}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        # The only neighbour that it has resolved is the peer.
        neighbours = pathlib.Path("/proc/thread-self/net/arp").read_text().splitlines()
        peer = next(row.split() for row in neighbours if row.startswith("10.0.0.1 "))
        self.peer = bytes.fromhex(peer[3].replace(":", ""))
        self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        self.socket.bind((peer[5], 0))
        self.socket.setblocking(False)
        # With this option, SO_SNDBUFFORCE, only the TAP's queue can hold the sender back.
        self.socket.setsockopt(socket.SOL_SOCKET, 32, 1 << 26)
        self.udp = socket.socket(type=socket.SOCK_DGRAM)
        self.mac = self.socket.getsockname()[4]
        self.address = bytes([10, 0, 0, number])

    def write(self, frame):
        with contextlib.suppress(OSError):
            self.socket.send(frame)

    def ip(self, protocol, text, port=9, fragment=0, mac=None):
        body = struct.pack("!2H8xB7x", port, 9, 0x50) + text
        packet = header(protocol, len(body), self.address, fragment) + body
        self.write(self.peer + (mac or self.mac) + b"\x08\x00" + packet)

    def runt(self):
        """Its IP header says UDP, and nothing follows."""
        packet = header(UDP, 0, self.address, 0)
        self.write(self.peer + self.mac + b"\x08\x00" + packet)

    def arp(self, mac):
        request = struct.pack("!2H2BH", 1, 0x800, 6, 4, 1) + mac + self.address
        self.write(b"\xff" * 6 + mac + b"\x08\x06" + request + bytes(6) + ASKED)

    def send_marks(self, protocols):
        """Gives the bytes by which each packet can be found."""
        name = f"host{self.address[3]}"
        absent = next(ABSENT)
        marks = {f"{name} arp": socket.inet_aton(absent)}
        self.udp.sendto(b"", (absent, 9))
        for number, protocol in enumerate(protocols):
            text = f"{name} protocol {protocol} flow {number:02}"
            marks[text] = text.encode()
            self.ip(protocol, marks[text], port=1000 + number)
        return marks


def random_mac():
    return b"\x02" + os.urandom(5)


def crowd(hca, flood, filler, host, guests):
    capture = hca.parent / "capture"
    capture.write_text("1")
    (hca / "tx_hold").write_text("1")
    for number in range(FRAMES):
        flood(number)
        # Runts and the like take no room in the send queue, so these keep it full.
        if number < 300:
            filler()
    marks = host.send_marks([ICMP, TCP] + [UDP] * 20)
    for guest in guests:
        marks |= guest.send_marks([ICMP, TCP, UDP])
    (hca / "tx_hold").write_text("0")

    deadline = time.monotonic() + 30
    while True:
        packets = capture.with_suffix(".pcap").read_bytes()
        if (
            all(mark in packets for mark in marks.values())
            or time.monotonic() > deadline
        ):
            break
        time.sleep(0.1)
    capture.write_text("0")

    def ahead_of(mark):
        before, found, _ = packets.partition(mark)
        return before.count(FILLER) + before.count(ASKED) if found else None

    ahead = {name: ahead_of(mark) for name, mark in marks.items()}
    worst = max(
        ahead, key=lambda name: FRAMES * 2 if ahead[name] is None else ahead[name]
    )
    return {worst: ahead[worst]}


def main(hca, *names):
    host, flooder, *guests = (Station(number) for number in (2, 21, 22, 23))
    floods = {
        "one_flow": lambda _: flooder.ip(UDP, FILLER),
        "many_flows": lambda number: flooder.ip(UDP, FILLER, port=number),
        "icmp": lambda _: flooder.ip(ICMP, FILLER),
        "tcp": lambda number: flooder.ip(TCP, FILLER, port=number),
        "arp": lambda _: flooder.arp(random_mac()),
        "fragments": lambda _: flooder.ip(UDP, FILLER, fragment=100),
        "runts": lambda _: flooder.runt(),
        "many_macs": lambda _: flooder.ip(ICMP, FILLER, mac=random_mac()),
    }

    def run(name):
        return crowd(
            pathlib.Path(hca),
            floods[name],
            lambda: flooder.ip(UDP, FILLER),
            host,
            guests,
        )

    print(json.dumps({name: run(name) for name in names}))


main(*sys.argv[1:])
