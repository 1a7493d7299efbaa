"""The preset for one repository on GitHub or GitHub Enterprise Server."""

from ebpf_egress.policy.presets.preset import (
    NETWORKS,
    Arguments,
    Parameter,
    Preset,
    RuleSet,
    Written,
    credential_or_own,
    given,
    repository,
    switch,
    url,
    url_of_one_host,
)

GITHUB = "https://github.com"
_GITHUB_API = "https://api.github.com"
_LFS_DOWNLOADS = "https://github-cloud.githubusercontent.com"
# Reading these shows settings, webhooks' addresses and leaked secrets, and no coding task needs them.
_PRIVATE = (
    *(
        "actions/secrets",
        "actions/organization-secrets",
        "actions/variables",
        "actions/organization-variables",
    ),
    *("codespaces", "dependabot/secrets", "environments", "hooks", "keys", "secret-scanning"),
)


def _build(arguments: Arguments) -> RuleSet:
    host, repo, name = arguments.one("host"), arguments.one("repo"), arguments.one("credential")
    push, pull_requests = arguments.all("push"), arguments.enabled("pull_requests")
    if (push or pull_requests) and not name:
        raise ValueError('a push or a pull request needs a "credential": a secret of the node, or own')
    api = f"{arguments.one('api') or (_GITHUB_API if host == GITHUB else f'{host}/api/v3')}/repos/{repo}"
    is_injected = name not in ("", "own")
    for_git = {"name": name, "basic_user": "x-access-token"} if is_injected else name
    for_api = {"name": name, "env": ["GH_TOKEN", "GITHUB_TOKEN"]} if is_injected else name

    def rule(id: str, destination: str, purpose: str, credential: object = None) -> Written:
        common = {"id": f"github-{id}", "destination": destination, "class": "source-control"}
        return common | given(purpose=purpose, credential=credential, networks=arguments.all("networks"))

    rules = [
        rule("git", f"{host}/{repo}", "clone and fetch, and push the named refs", for_git)
        | {"git": {"push": push} if push else "fetch", "ignore_case": True},
        rule("api", api, "read the repository's issues, pull requests and checks", for_api)
        | {"methods": ["GET", "HEAD"], "ignore_case": True}
        | {"except": [f"/{api.split('/', 3)[3]}/{path}" for path in _PRIVATE]},
    ]
    if pull_requests:
        opening = rule("pulls", f"{api}/pulls", "open a pull request", for_api)
        rules.append(opening | {"methods": ["POST"], "exact": True, "ignore_case": True})
    for number, storage in enumerate(arguments.all("lfs") or [_LFS_DOWNLOADS] * (host == GITHUB), 1):
        downloads = rule("lfs" if number == 1 else f"lfs.{number}", storage, "download Git LFS objects")
        rules.append(downloads | {"methods": ["GET", "HEAD"]})
    return RuleSet(rules, needs_justification=bool(push or pull_requests))


PRESETS = (
    Preset(
        "github-repo",
        1,
        "clone one repository with LFS and read its API, and perhaps push and open a pull request",
        (
            Parameter("repo", "the repository", repository, "acme/app", required=True),
            Parameter("push", "refs that may be pushed", str, "refs/heads/agent/*", repeats=True),
            Parameter("pull_requests", "allow opening a pull request", switch, "true", default="false"),
            Parameter("credential", "a token of the node, or own", credential_or_own, "github-token"),
            Parameter("host", "the server", url_of_one_host, "git.example.test", default=GITHUB),
            Parameter("api", "the REST API's root", url_of_one_host, "https://git.example.test/api/v3"),
            Parameter("lfs", "where LFS objects are stored", url, "media.example.test", repeats=True),
            NETWORKS,
        ),
        _build,
        (
            "REST API endpoints for repositories and for pull requests, at docs.github.com/rest",
            "The hosts for Git LFS, in the self-hosted runners reference at docs.github.com/actions",
            "gitprotocol-http(5), and docs/api/batch.md in the repository git-lfs/git-lfs",
        ),
        "git and Git LFS, against a stand-in server",
    ),
)
