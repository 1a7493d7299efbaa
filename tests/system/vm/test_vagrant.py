import os
import shutil
import subprocess

import pytest

from tests.support.paths import REPOSITORY


@pytest.mark.vm
def test_the_vagrantfile_is_valid(tmp_path):
    folder = shutil.copytree(REPOSITORY / "vagrant", tmp_path / "vagrant")
    env = os.environ | {"VAGRANT_HOME": str(tmp_path / "home"), "VAGRANT_CHECKPOINT_DISABLE": "1"}
    command = ["unshare", "--net", "vagrant", "validate"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Vagrantfile validated successfully.\n"), done.stderr
