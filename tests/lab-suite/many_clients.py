"""Loads a daemon's control socket, and prints what that costs it as JSON.

Usage: many_clients.py SOCKET PID listings DEVICE   4,096 guests claim addresses on DEVICE, and
                                                    250 clients ask for them and do not read
       many_clients.py SOCKET PID memberships       250 clients ask for 1,024 groups each, and exit
"""

import json
import os
import re
import socket
import struct
import sys
import threading
import time
from pathlib import Path
from typing import Any

CLIENTS = 250
ADDRESSES = 8192
PATH = sys.argv[1]


def line(**request: object) -> bytes:
    return json.dumps({"version": 1, **request}).encode() + b"\n"


def connect() -> socket.socket:
    client = socket.socket(socket.AF_UNIX)
    client.connect(PATH)
    return client


def ask(op: str) -> dict[str, Any]:
    with connect() as client:
        client.sendall(line(op=op))
        answer: dict[str, Any] = json.loads(client.makefile().readline())
    assert answer["type"] == op, answer
    return answer


def introduce_guests(device: str) -> None:
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    wire.bind((device, 0))
    while ask("stats")["interfaces"][0]["gauges"]["guest_addresses"] < ADDRESSES:
        for number in range(ADDRESSES):
            mac, ip = (
                struct.pack("!HI", 0x0200, number // 2),
                struct.pack("!BBH", 10, 9, number + 1),
            )
            arp = struct.pack("!HHBBH", 1, 0x0800, 6, 4, 1) + mac + ip + bytes(6) + ip
            wire.send(b"\xff" * 6 + mac + b"\x08\x06" + arp)
            if number % 256 == 0:
                ask("stats")


def listings() -> dict[str, int]:
    clients = [connect() for _ in range(CLIENTS)]
    for client in clients:
        client.sendall(line(op="neighbours"))
    # Peeking leaves the answer unread.
    return {
        "answered": sum(b"neighbours" in c.recv(32, socket.MSG_PEEK) for c in clients)
    }


def memberships() -> dict[str, int]:
    joins = b"".join(
        line(op="join", id=n, group="broadcast", attach=False) for n in range(1024)
    )
    clients, held, refused = [], 0, 0
    while len(clients) < CLIENTS:
        clients.append(connect())
        # Once the total is reached, one request is enough for each further client.
        requests = joins if refused == 0 else joins[: joins.index(b"\n") + 1]
        clients[-1].sendall(requests)
        answers = (
            a for a in clients[-1].makefile() if not a.startswith('{"type":"event"')
        )
        for _, answer in zip(requests.splitlines(), answers, strict=False):
            held += answer.startswith('{"type":"ok"')
            refused += "memberships in all" in answer
    for client in clients:
        client.close()
    while '"client"' in json.dumps(ask("groups")):
        time.sleep(0.5)
    return {"held": held, "refused": refused}


def main() -> None:
    if sys.argv[3] == "listings":
        introduce_guests(sys.argv[4])
    times, done = [], threading.Event()

    def time_status() -> None:
        while not done.wait(0.1):
            start = time.monotonic()
            ask("status")
            times.append(time.monotonic() - start)

    watcher = threading.Thread(target=time_status, daemon=True)
    watcher.start()
    # Otherwise each short answer preempts the daemon, and emulation makes such a switch costly.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    figures = listings() if sys.argv[3] == "listings" else memberships()
    done.set()
    watcher.join()
    peak = re.findall(
        r"VmHWM:\s+(\d+)", Path(f"/proc/{sys.argv[2]}/status").read_text()
    )
    slowest = round(max(times, default=0), 2)
    print(
        json.dumps(
            {**figures, "peak_mib": int(peak[0]) // 1024, "slowest_status_s": slowest}
        )
    )


if __name__ == "__main__":
    main()
