import json
import socket
import threading

import pytest

from ebpf_egress.config import paths


class ScriptedDaemon:
    """This listens on a control socket of its own, and gives each connection the next of its answers."""

    def __init__(self, folder):
        self.config = str(folder / "node.yaml")
        (folder / "node.yaml").write_text("state_dir: .\n")
        self.lines = []
        self._folder = folder

    @property
    def requests(self):
        return [json.loads(line) for line in self.lines]

    def answer(self, *answers):
        """An answer of None hangs up, as a daemon does when it dies."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._folder / paths.CONTROL_SOCKET))
        listener.listen()
        listener.settimeout(30)
        threading.Thread(target=self._serve, args=[listener, answers], daemon=True).start()

    def _serve(self, listener, answers):
        with listener:
            for answer in answers:
                with listener.accept()[0] as link, link.makefile("rb") as stream:
                    self.lines.append(stream.readline())
                    if answer is not None:
                        link.sendall(json.dumps(answer).encode() + b"\n")


@pytest.fixture
def daemon(tmp_path_factory, monkeypatch):
    scripted = ScriptedDaemon(tmp_path_factory.mktemp("node"))
    monkeypatch.setenv("EBPF_EGRESS_CONFIG", scripted.config)
    monkeypatch.setattr(
        "ebpf_egress.client.autostart.autostart", lambda _: pytest.fail("no daemon may start")
    )
    return scripted
