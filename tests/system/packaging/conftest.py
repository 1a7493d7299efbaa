import shutil
import sys

import pytest

from tests.system.packaging.helpers import call, copy_checkout


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """The wheel is built from the source distribution, which must therefore be whole too."""
    folder = tmp_path_factory.mktemp("wheel")
    source = copy_checkout(folder / "source")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    shutil.rmtree(source)
    assert len(list(folder.glob("*.tar.gz"))) == 1
    [built] = folder.glob("*.whl")
    return built
