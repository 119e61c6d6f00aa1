"""The forms in which a report can be written. Each is a module with a `render`."""

import os
from collections.abc import Callable, Mapping, Sequence

from ddprepro.errors import UsageError
from ddprepro.report_files import ReportFile
from ddprepro.reproduce.formats import as_json, junit, markdown
from ddprepro.reproduce.results.model import AnyReport

FORMATS: dict[str, Callable[[AnyReport], str]] = {
    "json": as_json.render,
    "junit": junit.render,
    "markdown": markdown.render,
}


class Destinations:
    """Where to write each format, checked before anything runs."""

    def __init__(self, by_format: Mapping[str, str | None], inputs: Sequence[str] = ()) -> None:
        self._files = {form: ReportFile(form, name, inputs) for form, name in by_format.items() if name is not None}
        if len({os.path.realpath(file.name) for file in self._files.values()}) < len(self._files):
            raise UsageError(f"{' and '.join(f'--{form}' for form in self._files)} need a different destination each")

    @property
    def use_stdout(self) -> bool:
        return any(file.is_stdout for file in self._files.values())

    def write(self, report: AnyReport) -> None:
        """A report that cannot be written does not keep the others from being written."""
        problems = []
        for form, file in self._files.items():
            try:
                file.write(FORMATS[form](report))
            except UsageError as error:
                problems.append(str(error))
        if problems:
            raise UsageError("; ".join(problems))
