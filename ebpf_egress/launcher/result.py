"""Writes `--result-file` as root, often in a folder where the command could leave a link or a forgery."""

import os

from ebpf_egress.errors import EgressError


class ResultFile:
    """Make this before the command starts, so that a bad path costs nothing and no stale result stays."""

    def __init__(self, path: str) -> None:
        self._path = path
        folder, self._name = os.path.split(os.path.abspath(path))
        self._stream = None
        try:
            if folder in ("/dev", "/dev/fd", "/proc/self/fd"):
                self._stream = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
                return
            self._folder = os.open(os.path.dirname(path) or ".", os.O_PATH | os.O_DIRECTORY)
            self._replace(b"")
            os.unlink(self._name, dir_fd=self._folder)
        except OSError as error:
            raise self._failure(error) from error

    def write(self, data: bytes) -> None:
        try:
            if self._stream is None:
                self._replace(data)
            else:
                with open(self._stream, "wb") as stream:
                    stream.write(data)
        except OSError as error:
            raise self._failure(error) from error

    def _replace(self, data: bytes) -> None:
        draft = f".ebpf-egress-{os.urandom(8).hex()}"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.rename(draft, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        except OSError:
            os.unlink(draft, dir_fd=self._folder)
            raise

    def _failure(self, error: OSError) -> EgressError:
        return EgressError(f"cannot write the result file {self._path}: {error.strerror}")
