"""The file formats of run reports. Each format is a module with a `render` function."""

import os
from collections.abc import Mapping, Sequence

from ddprepro.errors import UsageError
from ddprepro.report_files import ReportFile
from ddprepro.reproduce.formats import as_json, junit, markdown
from ddprepro.reproduce.results.model import AnyReport

FORMATS = {"json": as_json.render, "junit": junit.render, "markdown": markdown.render}


class ReportDestinations:
    """The files that the reports are written to, by format. They are validated before any case runs."""

    def __init__(self, by_format: Mapping[str, str | None], inputs: Sequence[str] = ()) -> None:
        self._files = {flag: ReportFile(flag, name, inputs) for flag, name in by_format.items() if name is not None}
        if len({os.path.realpath(file.name) for file in self._files.values()}) < len(self._files):
            raise UsageError(f"{' and '.join(f'--{flag}' for flag in self._files)} need different destinations")

    @property
    def use_stdout(self) -> bool:
        return any(file.is_stdout for file in self._files.values())

    def write(self, report: AnyReport) -> None:
        """Write the report in each format. If one file cannot be written, the other files are still written."""
        problems = []
        for flag, file in self._files.items():
            try:
                file.write(FORMATS[flag](report))
            except UsageError as error:
                problems.append(str(error))
        if problems:
            raise UsageError("; ".join(problems))
