"""The forms in which a report can be written. Each is a module with a `render`."""

import os
from collections.abc import Callable, Mapping

from ddprepro import files
from ddprepro.errors import UsageError
from ddprepro.reproduce.formats import as_json, junit, markdown
from ddprepro.reproduce.results.model import AnyReport

FORMATS: dict[str, Callable[[AnyReport], str]] = {
    "json": as_json.render,
    "junit": junit.render,
    "markdown": markdown.render,
}


class Destinations:
    """Where to write each format, checked before anything runs."""

    def __init__(self, by_format: Mapping[str, str | None]) -> None:
        self._given = {name: destination for name, destination in by_format.items() if destination is not None}
        for name, destination in self._given.items():
            files.check_writable(f"--{name}", destination)
        if len(set(map(os.path.realpath, self._given.values()))) < len(self._given):
            raise UsageError(f"{' and '.join(f'--{name}' for name in self._given)} need a different destination each")

    @property
    def use_stdout(self) -> bool:
        return files.STDOUT in self._given.values()

    def write(self, report: AnyReport) -> None:
        for name, destination in self._given.items():
            files.write(destination, FORMATS[name](report))
