#!/usr/bin/env python3
"""An example approver, which asks the person at its terminal about each question that a node posts to it.

    ./approver.py --token-file token 127.0.0.1:8700

    approver: {webhook: "http://127.0.0.1:8700/", headers_file: /etc/ebpf-egress/approver-headers}

The headers file has the line `Authorization: Bearer TOKEN`. Between machines, put TLS in front of this.
To ask in a chat tool instead, replace `decide`.
"""

import argparse
import getpass
import hmac
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MAX_QUESTIONS = 1024
MAX_BYTES = 1 << 20
WAIT_SECONDS = 5  # A node waits 10 s for each answer, and asks again after a 202.


def decide(question):
    print(f"\n{question['text']}\n{json.dumps(question.get('rule', ''))}")
    word, _, ticket = input("Type `approve TICKET`, `once TICKET` or `reject`: ").strip().partition(" ")
    if word in ("approve", "once") and ticket:
        return {"decision": "approve", "by": getpass.getuser(), "ticket": ticket, "once": word == "once"}
    return {"decision": "reject", "by": getpass.getuser()}


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self):
        length = int(self.headers.get("Content-Length", 0))
        given = self.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(given, b"Bearer " + token) or not 0 < length <= MAX_BYTES:
            return self.reply(403)
        question = json.loads(self.rfile.read(length))
        # A denial that is held again has the same id, but is a new question.
        key = question["node"], question["id"], question.get("expires_at")
        with changed:
            if key not in answers:
                if unasked.full():
                    return self.reply(503)
                answers[key] = None
                unasked.put((key, question))
            changed.wait_for(lambda: answers.get(key), WAIT_SECONDS)
            answer = answers.get(key)
        return self.reply(200, json.dumps(answer).encode()) if answer else self.reply(202)

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser(description="Ask the person at this terminal about held denials.")
parser.add_argument("address", metavar="ADDRESS:PORT")
parser.add_argument("--token-file", type=Path, required=True)
args = parser.parse_args()
token = args.token_file.read_bytes().strip()
answers, unasked, changed = {}, queue.Queue(MAX_QUESTIONS), threading.Condition()
host, _, port = args.address.rpartition(":")
server = ThreadingHTTPServer((host, int(port)), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"Listening on {args.address}", flush=True)
while True:
    key, question = unasked.get()
    answer = decide(question)
    with changed:
        answers[key] = answer
        if len(answers) > 2 * MAX_QUESTIONS:
            del answers[next(iter(answers))]
        changed.notify_all()
