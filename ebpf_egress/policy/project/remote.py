"""Finds the repository that a project was cloned from."""

import re
from urllib.parse import urlsplit

from ebpf_egress.policy.presets.github import GITHUB
from ebpf_egress.policy.presets.preset import repository
from ebpf_egress.policy.project.survey import Finding, Survey, ask_client, without_secrets

# This is what `Finding.preset` holds for a repository that no preset describes.
PLAIN_GIT = "git"
_SSH = re.compile(r"ssh://(?:[^@/]*@)?([^:/]+)(?::[0-9]+)?/(.+)|(?:[^@/]*@)?([\w.-]+):(?!//)/?(.+)")


def survey_remote(survey: Survey, is_github: bool) -> None:
    """With `is_github`, the user has said that the server speaks GitHub's API, whatever its name."""
    # `git config` runs no hook or helper of the repository's.
    listed = ask_client("git", "-C", str(survey.folder), "config", "--get-regexp", r"^remote\..*\.url$")
    remotes = dict(line.partition(" ")[::2] for line in listed.splitlines())
    address = remotes.get("remote.origin.url") or next(iter(remotes.values()), "")
    comments = []
    if ssh := _SSH.fullmatch(address):
        host, path = filter(None, ssh.groups())
        address = f"https://{host}/{path}"
        comments.append(f"ssh cannot be inspected, so switch the remote to https://{host}.")
    if not address.startswith(("https://", "http://")):
        return
    path = urlsplit(address).path.strip("/").removesuffix(".git")
    server = without_secrets("/".join(address.split("/")[:3]))
    if not server or not without_secrets(address) or not re.fullmatch(r"[\w~./-]+", path):
        survey.notes.append("the git remote is not a plain web address, so it was left out")
    elif (is_github or server == GITHUB) and _is_repository(path):
        arguments = {"repo": [path]} | ({} if server == GITHUB else {"host": [server]})
        survey.findings.append(Finding("github-repo", arguments, ["the git remote"], comments))
    else:
        arguments = {"destination": [f"{server}/{path}"]}
        survey.findings.append(Finding(PLAIN_GIT, arguments, ["the git remote"], comments))


def _is_repository(path: str) -> bool:
    try:
        return bool(repository(path))
    except ValueError:
        return False
