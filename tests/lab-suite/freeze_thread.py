"""Stops the thread with the given id, and reaps it when its process ends."""

import ctypes
import os
import sys

PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_ALL = 0x4206, 0x4207, 0x40000000
thread = int(sys.argv[1])
libc = ctypes.CDLL(None, use_errno=True)
for request in PTRACE_SEIZE, PTRACE_INTERRUPT:
    if libc.ptrace(request, thread, None, None):
        sys.exit(f"ptrace: {os.strerror(ctypes.get_errno())}")
while os.WIFSTOPPED(os.waitpid(thread, WAIT_ALL)[1]):
    pass
