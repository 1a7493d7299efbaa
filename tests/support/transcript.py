"""Draws commands and their output as a picture of a terminal."""

import io
import re

from rich.console import Console


def draw(transcript, path):
    console = Console(record=True, width=124, file=io.StringIO(), markup=False, highlight=False)
    for commands, output in transcript:
        for command in commands.splitlines():
            console.print(f"$ {command}", style="bold #7fd7ff")
        console.print(output, end="")
    picture = console.export_svg(title="ebpf-egress", font_aspect_ratio=0.602)
    # Rich asks a CDN for its font, and the picture must need nothing from outside.
    path.write_text(re.sub(r"@font-face {.*?}\s*", "", picture, flags=re.DOTALL))
