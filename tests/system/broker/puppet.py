"""The command of a run. It connects where it is told, and hands the socket to the test.

A socket stays under the enforcement of the cgroup in which it was made, whoever holds it.
"""

import json
import socket
import subprocess
import sys

with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as test:
    test.connect(sys.argv[1])
    while order := test.recv(65536):
        verb, *words = json.loads(order)
        if verb == "exec":
            done = subprocess.run(words, capture_output=True, text=True)
            test.send(json.dumps([done.returncode, done.stdout, done.stderr[-4000:]]).encode())
            continue
        try:
            with socket.create_connection(tuple(words), 20) as sock:
                socket.send_fds(test, [b"null"], [sock.fileno()])
        except OSError as error:
            test.send(json.dumps(repr(error)).encode())
