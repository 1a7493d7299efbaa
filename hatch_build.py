"""Compile the BPF programs whenever a wheel is built, so that a node needs no compiler.

With EBPF_EGRESS_MYPYC=1, mypyc also compiles the modules that every inspected request or cached lookup passes
through, and the wheel is for this platform and Python alone. That takes a C compiler and Python's headers.
"""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MYPYC_REQUIREMENTS = ["mypy==2.5.0", "setuptools"]
# A class in one of these can have subclasses only in these, and takes no weak reference or new attribute.
# A generator expression in one is built whole, so write a loop where a caller may stop early.
HOT_MODULES = """
    audit/decisions audit/in_flight
    broker/accounting broker/exchange broker/in_flight broker/run
    broker/downstream/http1 broker/downstream/routing broker/downstream/short_names
    broker/http/http1 broker/http/lenient broker/http/messages broker/inspect/body broker/inspect/judge
    broker/transport/scheduler broker/transport/tcp
    broker/upstream/forwarded broker/upstream/http1 broker/upstream/pool
    kernel/control kernel/orig_dst policy/decide/urls policy/index
""".split()  # noqa: SIM905
# The result must not depend on which of our dependencies the builder has installed.
_SETUP = """
import os, sys
from mypyc.build import mypycify
from setuptools import setup
flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
level = os.environ.get("MYPYC_OPT_LEVEL", "2")
modules = mypycify([*flags, *sys.argv[1:]], opt_level=level, debug_level="0", group_name="ebpf_egress._hot")
setup(name="hot", packages=[], ext_modules=modules, script_args=["--quiet", "build_ext", "--inplace"])
"""


class Compile(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return MYPYC_REQUIREMENTS if _wants_mypyc() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        runpy.run_path(str(Path(self.root, "bpf", "compile.py")), run_name="__main__")
        if _wants_mypyc() and version != "editable":
            self._scratch = tempfile.TemporaryDirectory()  # It goes when the build's process ends.
            folder = Path(self._scratch.name)
            shutil.copytree(Path(self.root, "ebpf_egress"), folder / "ebpf_egress")
            sources = [f"ebpf_egress/{name}.py" for name in HOT_MODULES]
            subprocess.run([sys.executable, "-c", _SETUP, *sources], cwd=folder, check=True)
            for built in folder.glob("ebpf_egress/**/*.so"):
                build_data["force_include"][str(built)] = str(built.relative_to(folder))
            build_data.update(pure_python=False, infer_tag=True)


def _wants_mypyc() -> bool:
    return os.environ.get("EBPF_EGRESS_MYPYC") == "1"
