"""Gets and renews a lease on ib0.

Arguments: the client identifier in hex, the server, and optionally `chaddr` in hex.
"""

import os
import socket
import sys

identifier, server = bytes.fromhex(sys.argv[1]), sys.argv[2]
chaddr = bytes.fromhex("".join(sys.argv[3:]))
link = socket.socket(type=socket.SOCK_DGRAM)
for option, value in (socket.SO_BROADCAST, 1), (socket.SO_BINDTODEVICE, b"ib0"):
    link.setsockopt(socket.SOL_SOCKET, option, value)
link.bind(("", 68))
link.settimeout(30)


def ask(kind, own=b"", more=b""):
    header = bytes([1, 32, len(chaddr), 0]) + b"4390"
    header += b"\0\0\0\0" + own if own else b"\0\0\x80\0"
    header = header.ljust(28, b"\0") + chaddr
    if identifier:
        more += b"\x3d%c%b" % (len(identifier), identifier)
    options = b"\x63\x82\x53\x63\x35\x01%c%b\xff" % (kind, more)
    link.sendto(
        header.ljust(236, b"\0") + options.ljust(64, b"\0"),
        (server if own else "<broadcast>", 67),
    )
    reply = link.recv(2048)
    name = {2: "offer", 5: "ack"}[reply[reply.index(b"\x35\x01", 240) + 2]]
    print(
        name,
        socket.inet_ntoa(reply[16:20]),
        reply[1],
        reply[2],
        any(reply[28:44]),
        flush=True,
    )
    return reply[16:20]


address = ask(1)
ask(3, more=b"\x32\x04" + address + b"\x36\x04" + socket.inet_aton(server))
os.system(f"ip address add {socket.inet_ntoa(address)}/24 dev ib0")
ask(3, own=address)
