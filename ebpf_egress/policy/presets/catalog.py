"""Finds a preset by its name and version."""

from ebpf_egress.config.sources import quoted, suggestion
from ebpf_egress.policy.presets import github, models, registries
from ebpf_egress.policy.presets.preset import Preset

PRESETS = (*registries.PRESETS, *github.PRESETS, *models.PRESETS)
LATEST = {preset.name: preset for preset in sorted(PRESETS, key=lambda preset: preset.version)}


def find(text: str) -> Preset:
    """Return the preset NAME@VERSION, or the latest version of NAME."""
    name, _, version = (part.strip().lower() for part in text.partition("@"))
    if name not in LATEST:
        raise ValueError(f"there is no such preset{suggestion(name, LATEST)}")
    for preset in PRESETS:
        if preset.name == name and version.removeprefix("v") == str(preset.version):
            return preset
    if version:
        raise ValueError(f"this release has no version {quoted(version)} of it; the latest is {LATEST[name]}")
    return LATEST[name]


def find_pinned(text: str) -> Preset:
    """A contract names the version, so that an upgrade never changes what it allows."""
    preset = find(text)
    if not text.partition("@")[2].strip():
        raise ValueError(f"name its version, as in {preset}")
    return preset
