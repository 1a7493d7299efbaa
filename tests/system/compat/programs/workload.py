"""Sends to an echo server until its input closes, and runs each line of its input as a shell command.

Each command's exit status and output come back as one line of JSON. A broken stream is not reopened.
"""

import contextlib
import json
import select
import socket
import subprocess
import sys

PACE_SECONDS = 0.005

stream = socket.create_connection((sys.argv[1], 7), timeout=60)
while True:
    if not select.select([sys.stdin], [], [], PACE_SECONDS)[0]:
        with contextlib.suppress(OSError):
            stream.sendall(bytes(100))
            stream.recv(1 << 16)
    elif line := sys.stdin.readline():
        done = subprocess.run(line, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        print(json.dumps([done.returncode, done.stdout]), flush=True)
    else:
        sys.exit(7)
