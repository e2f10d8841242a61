"""Listens with rdma_cm on an IPv4 address, until it is killed: cm_listener.py ADDRESS."""

import ctypes
import signal
import socket
import struct
import sys

RDMA_PS_UDP = 0x0111

cm = ctypes.CDLL("librdmacm.so.1", use_errno=True)
cm_id = ctypes.c_void_p()
address = struct.pack("H", socket.AF_INET) + struct.pack(
    "!H4s8x", 988, socket.inet_aton(sys.argv[1])
)
if (
    cm.rdma_create_id(None, ctypes.byref(cm_id), None, RDMA_PS_UDP)
    or cm.rdma_bind_addr(cm_id, address)
    or cm.rdma_listen(cm_id, 1)
):
    sys.exit(f"rdma_cm failed with errno {ctypes.get_errno()}")
print("listening", flush=True)
signal.pause()
