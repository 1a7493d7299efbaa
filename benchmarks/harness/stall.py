"""Open 100 HTTP/2 streams to a file, read part of each, print "stalled", and hold them until stdin closes.

The first few are read far enough for their windows to grow, which is the worst case for a proxy's memory.
"""

import socket
import ssl
import sys

import h2.connection
import h2.events

STREAMS, FAR_READ, FAR_BYTES = 100, 4, 12 << 20
DEFAULT_WINDOW = 65535


def stall(host: str, path: str, trust: str) -> None:
    context = ssl.create_default_context(cafile=trust)
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection((host, 443), 60), server_hostname=host) as sock:
        client = h2.connection.H2Connection()
        client.initiate_connection()
        client.increment_flow_control_window(1 << 30)
        head = [(":method", "GET"), (":scheme", "https"), (":authority", host), (":path", path)]
        for number in range(STREAMS):
            client.send_headers(2 * number + 1, head, end_stream=True)
            if number < FAR_READ:
                client.increment_flow_control_window(FAR_BYTES, 2 * number + 1)
        wanted = STREAMS * DEFAULT_WINDOW + FAR_READ * FAR_BYTES
        while wanted:
            sock.sendall(client.data_to_send())
            if not (data := sock.recv(1 << 16)):
                raise ConnectionError(f"the connection ended {wanted} bytes short")
            for event in client.receive_data(data):
                wanted -= len(event.data) if isinstance(event, h2.events.DataReceived) else 0
        print("stalled", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    stall(*sys.argv[1:])
