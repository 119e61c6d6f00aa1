"""Reading the files that the probe writes."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddprepro.evidence.model import Frame
from ddprepro.text import printable

Event = dict[str, Any]


def read_events(folder: Path, log: str = "events") -> Iterator[Event]:
    with contextlib.suppress(FileNotFoundError), (folder / log).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # the last line may be half written
                yield json.loads(line)


def read_published(folder: Path, pid: int, name: str) -> Any:
    try:
        return json.loads((folder / f"{pid}.{name}").read_bytes())
    except (OSError, ValueError):
        return None


def read_frames(frames: list[Event], base: Path) -> list[Frame]:
    """Files under `base` get relative names."""
    return [
        Frame(
            printable(f["file"].removeprefix(f"{base}/")), f["line"], printable(f["function"]), printable(f["source"])
        )
        for f in frames
    ]
