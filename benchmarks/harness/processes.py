"""Read what a process has used."""

from pathlib import Path


def memory_bytes(pid: int, field: str = "VmRSS") -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def cpu_seconds(pid: int) -> float:
    """This counts the threads that the process has now."""
    return (
        sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )
