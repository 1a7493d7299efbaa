"""Keeps what the caller's trust variables named, beside what the daemon's name."""

import os

from ebpf_egress.config.paths import SANDBOX_FILES
from ebpf_egress.config.roots import merged_roots, read_roots
from ebpf_egress.text import printable

_BUNDLE = f"{SANDBOX_FILES}/bundle.pem"


def trust_variables(environment: dict[bytes, bytes], added: dict[str, str]) -> dict[bytes, bytes]:
    """Give the variables to put over the command's `environment`.

    Call this in the sandbox and as the command's user, so that it reads nothing that the command could not.
    """
    variables = {}
    bundles = {_BUNDLE: _BUNDLE}
    for name, theirs in os.environ.items():
        if added.get(name.upper() if name == "npm_config_cafile" else name) == _BUNDLE and theirs:
            if theirs not in bundles:
                bundles[theirs] = _merge(name, theirs)
            variables[name] = bundles[theirs]
    if "npm_config_cafile" in variables:  # npm takes either spelling, so the two must agree.
        variables["NPM_CONFIG_CAFILE"] = variables["npm_config_cafile"]
    if os.path.exists(f"{SANDBOX_FILES}/sitecustomize.py"):
        theirs = os.fsdecode(environment.get(b"PYTHONPATH", b""))
        variables["PYTHONPATH"] = f"{SANDBOX_FILES}:{theirs}" if theirs else SANDBOX_FILES
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def _merge(name: str, theirs: str) -> str:
    path = f"/run/user/{os.getuid()}/{name}.pem"
    try:
        if not (bundle := merged_roots(read_roots(_BUNDLE), read_roots(theirs))):
            return _BUNDLE
        with open(path, "xb") as file:
            file.write(bundle)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        warning = f"ebpf-egress: warning: the roots in {name} are left out: {theirs}: {cause}"
        try:  # noqa: SIM105 (contextlib is too slow to import)
            os.write(2, os.fsencode(f"{printable(warning)}\n"))
        except OSError:
            pass
        return _BUNDLE
    return path
