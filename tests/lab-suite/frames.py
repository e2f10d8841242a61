"""Sends what no ordinary program does.

frames.py reverse-arp INTERFACE
frames.py cut-off INTERFACE COUNT
frames.py lldp INTERFACE COUNT
frames.py spray INTERFACE COUNT
frames.py without-source INTERFACE PORT ADDRESS...
"""

import socket
import struct
import sys
import time

BROADCAST = b"\xff" * 6
ETHERNET_AND_IPV4 = bytes.fromhex("0001 0800 06 04")


def ethernet(interface):
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    link.bind((interface, 0))
    return link


def reverse_arp(interface):
    """All that QEMU sends for a machine that cannot announce itself."""
    link = ethernet(interface)
    mac = link.getsockname()[4]
    request = ETHERNET_AND_IPV4 + b"\0\3" + (mac + bytes(4)) * 2
    link.send((BROADCAST + mac + b"\x80\x35" + request).ljust(60, b"\0"))


def lldp(interface, count):
    """So many empty frames of a protocol that IPoIB cannot carry."""
    link = ethernet(interface)
    frame = bytes.fromhex("0180c200000e") + link.getsockname()[4] + b"\x88\xcc"
    for _ in range(int(count)):
        link.send(frame.ljust(60, b"\0"))
        time.sleep(0.002)


def spray(interface, count):
    """An ARP request from each of so many MACs, slowly enough for the lab to lose few."""
    link = ethernet(interface)
    for number in range(int(count)):
        mac = struct.pack("!HI", 0x0299, number)
        sender = mac + struct.pack("!HH", 0x0A09, number)
        request = (
            ETHERNET_AND_IPV4
            + b"\0\1"
            + sender
            + bytes(6)
            + socket.inet_aton("10.9.255.254")
        )
        link.send(BROADCAST + mac + b"\x08\x06" + request)
        time.sleep(0.002)


def broadcast_group(interface):
    """Python's packet addresses hold only 8 bytes, so a frame names the group itself."""
    with open(f"/sys/class/net/{interface}/broadcast") as file:
        return bytes.fromhex(file.read().strip().replace(":", ""))


def cut_off(interface, count):
    """So many halves of an IPv4 header, through the IPoIB broadcast group."""
    link = ethernet(interface)
    frame = broadcast_group(interface) + b"\x08\0\0\0\x45" + bytes(9)
    for _ in range(int(count)):
        link.send(frame)
        time.sleep(0.002)


def without_source(interface, port, *addresses):
    """A UDP datagram from 0.0.0.0 to each address, through the IPoIB broadcast group."""
    group = broadcast_group(interface)
    link = ethernet(interface)
    for address in addresses:
        text = f"from nobody to {address}\n".encode()
        udp = struct.pack("!4H", 9, int(port), 8 + len(text), 0) + text
        header = struct.pack(
            "!BBHIBBH4x4s",
            0x45,
            0,
            20 + len(udp),
            0,
            1,
            17,
            0,
            socket.inet_aton(address),
        )
        checksum = 0xFFFF - sum(struct.unpack("!10H", header)) % 0xFFFF
        link.send(
            group
            + b"\x08\0\0\0"
            + header[:10]
            + struct.pack("!H", checksum)
            + header[12:]
            + udp
        )


{
    "reverse-arp": reverse_arp,
    "cut-off": cut_off,
    "lldp": lldp,
    "spray": spray,
    "without-source": without_source,
}[sys.argv[1]](*sys.argv[2:])
