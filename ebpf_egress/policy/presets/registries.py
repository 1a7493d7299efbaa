"""Read-only presets for package registries. Each has a protocol and no host, as companies use mirrors."""

from collections.abc import Callable, Sequence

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
    url,
    url_of_one_host,
)

CLASS = "package-registry"
_FILES = Parameter(
    "files", "where downloads come from, if that is elsewhere", url, "files.example.test", repeats=True
)
_CREDENTIAL = Parameter(
    "credential", "a secret of the node to send to the registry's host, or own", credential_or_own, "mirror"
)
_USER = Parameter("user", "send the credential by Basic authentication as this user", str, "ci")


def _credential(arguments: Arguments) -> object:
    name, user = arguments.one("credential"), arguments.one("user")
    if user and name in ("", "own"):
        raise ValueError('"user" needs a "credential" of the node')
    return {"name": name, "basic_user": user} if user else name


def _rule(arguments: Arguments, id: str, destinations: Sequence[str], purpose: str) -> Written:
    """Return a rule that reads. Only the registry's own host is sent the credential."""
    own = all(_origin(to) == _origin(arguments.one("registry")) for to in destinations)
    return {
        "id": id,
        "destination": list(destinations),
        "class": CLASS,
        "methods": ["GET", "HEAD"],
        "purpose": purpose,
        **given(credential=own and _credential(arguments), networks=arguments.all("networks")),
    }


def _downloads(arguments: Arguments, id: str) -> list[Written]:
    places = arguments.all("files")
    ids = [id, *(f"{id}.{number}" for number in range(2, len(places) + 1))]
    return [_rule(arguments, id, [to], "download packages") for id, to in zip(ids, places, strict=False)]


def _origin(address: str) -> str:
    return "/".join(address.split("/")[:3])


def beside_index(index: str) -> str:
    """Mirrors keep their files beside the index, as in /repository/python/{simple,packages}."""
    return index if index == _origin(index) else index.rpartition("/")[0]


def _pypi(arguments: Arguments) -> RuleSet:
    index = arguments.one("registry")
    files = arguments.all("files")
    listing = _rule(arguments, "pypi-index", [index if files else beside_index(index)], "list packages")
    return RuleSet([listing, *_downloads(arguments, "pypi-files")])


def _npm(arguments: Arguments) -> RuleSet:
    registry = arguments.one("registry")
    reports = [f"{registry}/-/npm/v1/security/{path}" for path in ("advisories/bulk", "audits/quick")]
    audit = _rule(arguments, "npm-audit", reports, "look up advisories for the installed versions")
    audit |= {"exact": True, "methods": ["POST"], "payload_class": "npm-audit"}
    packages = _rule(arguments, "npm-registry", [registry], "list and download packages")
    return RuleSet(
        [packages, audit, *_downloads(arguments, "npm-files")],
        {"npm-audit": {"max_bytes": "4MiB", "content_types": ["application/json"]}},
    )


def _go(arguments: Arguments) -> RuleSet:
    rules = [_rule(arguments, "go-proxy", [arguments.one("registry")], "list and download modules")]
    if database := arguments.one("checksums"):
        paths = [f"{database}/{path}" for path in ("latest", "lookup", "tile")]
        rules.append(_rule(arguments, "go-checksums", paths, "verify modules"))
    return RuleSet([*rules, *_downloads(arguments, "go-files")])


def _apt(arguments: Arguments) -> RuleSet:
    folders = [f"{arguments.one('registry')}/{folder}" for folder in ("dists", "pool")]
    archive = _rule(arguments, "apt-archive", folders, "list and download packages")
    return RuleSet([archive, *_downloads(arguments, "apt-files")])


def _huggingface(arguments: Arguments) -> RuleSet:
    paths = [
        path
        for repo in arguments.all("repo") or ["*/*"]
        for kind, prefix in (("models", ""), ("datasets", "datasets/"))
        for path in (f"{prefix}{repo}/resolve", f"api/{kind}/{repo}", f"api/resolve-cache/{kind}/{repo}")
    ]
    hub = [f"{arguments.one('registry')}/{path}" for path in paths]
    listing = _rule(arguments, "huggingface-hub", hub, "list and download models and data sets")
    return RuleSet([listing, *_downloads(arguments, "huggingface-files")])


def _folder(name: str) -> Callable[[Arguments], RuleSet]:
    """Build the preset of a registry whose protocol is a tree of static files."""

    def build(arguments: Arguments) -> RuleSet:
        registry = _rule(arguments, f"{name}-registry", [arguments.one("registry")], "list packages")
        return RuleSet([registry, *_downloads(arguments, f"{name}-files")])

    return build


def _parameters(meaning: str, example: str, *others: Parameter) -> tuple[Parameter, ...]:
    registry = Parameter("registry", meaning, url_of_one_host, example, required=True)
    return registry, _FILES, *others, _CREDENTIAL, _USER, NETWORKS


PRESETS = (
    Preset(
        "pypi",
        1,
        "install Python packages",
        _parameters("the index, as in pip's index-url", "https://index.example.test/simple/"),
        _pypi,
        ("Simple repository API, in the Python Packaging User Guide (PEP 503, PEP 658 and PEP 691)",),
        "pip and uv, against a stand-in index",
    ),
    Preset(
        "npm",
        1,
        "install and audit JavaScript packages",
        _parameters("the registry, as in npm's settings", "https://js.example.test/"),
        _npm,
        ("docs/REGISTRY-API.md in the repository npm/registry", "Audit Endpoints, in `npm help audit`"),
        "npm, against a stand-in registry",
    ),
    Preset(
        "crates",
        1,
        "fetch Rust crates",
        _parameters("the sparse index, without sparse+", "https://index.example.test/"),
        _folder("crates"),
        ("Registry Index, in the Cargo Book; `files` is the `dl` of the index's config.json",),
        "cargo, against a stand-in index",
    ),
    Preset(
        "go",
        1,
        "fetch Go modules",
        _parameters(
            "the module proxy, as in GOPROXY",
            "https://modules.example.test/",
            Parameter("checksums", "the checksum database, as in GOSUMDB", url, "sum.example.test"),
        ),
        _go,
        ("GOPROXY protocol, and Checksum database, in the Go Modules Reference",),
        "go, against a stand-in proxy, without a checksum database",
    ),
    Preset(
        "maven",
        1,
        "fetch Java artifacts",
        _parameters("the repository or mirror, as in settings.xml", "https://java.example.test/maven2/"),
        _folder("maven"),
        ("Maven Repository Layout, in Apache Maven's documentation",),
        "mvn, against a stand-in repository",
    ),
    Preset(
        "apt",
        1,
        "install Debian or Ubuntu packages",
        _parameters("the archive, as in sources.list", "http://deb.example.test/debian/"),
        _apt,
        ("DebianRepository/Format, in the Debian Wiki",),
        "apt-get, against a stand-in archive",
    ),
    Preset(
        "huggingface",
        1,
        "download models and data sets",
        _parameters(
            "the hub, as in HF_ENDPOINT",
            "https://hub.example.test/",
            Parameter("repo", "allow only this repository", repository, "acme/classifier", repeats=True),
        ),
        _huggingface,
        ("file_download.py and hf_api.py in the library huggingface_hub",),
        "huggingface_hub, against a stand-in hub, without Xet storage",
    ),
)
