"""Install packages from conda-forge into a folder: python scripts/fetch_conda.py FOLDER PACKAGE...

A proxy comes from HTTPS_PROXY, and a private CA from the system's store or SSL_CERT_FILE. A mirror comes from
conda's `channel_alias` (CONDA_CHANNEL_ALIAS or ~/.condarc), or from `mirrors` in the config.toml of pixi.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

import yaml
from rattler import Channel, ChannelConfig, Client, Gateway, VirtualPackage, install, solve
from rattler.config import Config

CHANNEL = "conda-forge"


def channel() -> Channel:
    condarc = Path.home() / ".condarc"
    settings = (yaml.safe_load(condarc.read_text()) if condarc.exists() else None) or {}
    alias = os.environ.get("CONDA_CHANNEL_ALIAS") or settings.get("channel_alias")
    return Channel(CHANNEL, ChannelConfig(alias.rstrip("/") + "/") if alias else ChannelConfig())


async def fetch(folder: Path, packages: list[str]) -> None:
    config = Config.load_from_default_locations("pixi")
    client = Client.from_config(config)
    # The downloads are not kept. They lie beside the folder, so that its files can be hard links to them.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as downloads:
        gateway = Gateway.from_config(config, Path(downloads, "index"), client)
        records = await solve([channel()], packages, gateway, virtual_packages=VirtualPackage.detect())
        await install(records, folder, Path(downloads, "packages"), client=client, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]).absolute(), sys.argv[2:]))
