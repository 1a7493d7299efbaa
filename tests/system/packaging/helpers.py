import shutil
import subprocess

from tests.support.paths import REPOSITORY

GIT = ("git", "-c", f"safe.directory={REPOSITORY}", "-c", "user.name=test", "-c", "user.email=t@example.test")


def call(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(copy):
    """Make a git repository of the working tree, without what git ignores, such as the compiled programs."""
    names = call(*GIT, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in names.split("\0"):
        if (REPOSITORY / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, copy / name)
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--no-verify", "-m", "Copy")):
        call(*GIT, *step, cwd=copy)
    return copy
