"""Writes a Program as the files of a case."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import libcst as cst
import tomli_w

from ddprepro.reduce import marks
from ddprepro.reduce.case_record import expectation, launch_keys
from ddprepro.reduce.imports import library_imports
from ddprepro.reduce.privacy import Scrubber
from ddprepro.reduce.program import Program
from ddprepro.reduce.schedule import tidied
from ddprepro.reduce.symptom import RAISED_AT, REPORTED_AT, Symptom, Target
from ddprepro.reduce.syntax import trees_of
from ddprepro.text import one_line

_CONFIGURATION_SUFFIXES = (".py", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
_MAX_CONFIGURATION_BYTES = 8000


@dataclass(frozen=True)
class CaseDraft:
    """A program that is ready to be published, with what is known about its failure."""

    program: Program  # It is scrubbed. Its links are the files that the case needs and does not hold.
    configuration: dict[str, str]  # the text of the small files that the case holds, by their paths
    symptom: Symptom
    target: Target
    scrubber: Scrubber
    joins_process_group: bool

    @classmethod
    def of(cls, program: Program, symptom: Symptom, target: Target, scrubber: Scrubber, joins: bool) -> "CaseDraft":
        scrubbed = scrubber.program(program)
        program = tidied(scrubbed if scrubbed == program else scrubber.with_links_to_home(scrubbed))
        configuration = {}
        for name, path in program.links.items():
            is_small = os.path.isfile(path) and os.path.getsize(path) <= _MAX_CONFIGURATION_BYTES
            if is_small and name.endswith(_CONFIGURATION_SUFFIXES) and not re.search(r"(^|/)\.|^home/", name):
                configuration[name] = scrubber.configuration(Path(path).read_text(errors="replace"))
        links = {name: path for name, path in program.links.items() if name not in configuration}
        program = scrubber.program(replace(program, links=links))  # The configuration may have shown more secrets.
        return cls(program, configuration, symptom, target, scrubber, joins)

    @property
    def title(self) -> str:
        symptom = self.symptom
        titles = {
            "error": f"{symptom.name}: {next(iter((symptom.message or '').splitlines()), '')}",
            "exit": f"A process ends with {symptom.name}",
            "hang": f"Deadlock in {' and '.join(sorted({call for call, _ in symptom.places}))}",
            "finding": f"{symptom.rule}: {symptom.message}",
        }
        return one_line(self.scrubber.text(titles[symptom.kind]), 110)

    @property
    def modules(self) -> list[str]:
        """The top-level modules that the program imports from packages other than torch."""
        names = [name.full_name for name in library_imports(self.program)]
        modules = {name.partition(".")[0] for name in names} - {"torch"}
        return sorted(modules | {"tensorboard" for name in names if name.startswith("torch.utils.tensorboard")})

    @property
    def outside_paths(self) -> list[str]:
        """The existing files outside the case's folder that the program names."""
        strings = [
            string.raw_value for tree in trees_of(self.program).values() for string in tree.find(cst.SimpleString)
        ]
        words = {word.rpartition("=")[2] for word in (*strings, *self.program.args, *self.program.env.values())}
        paths = (word for word in words if re.match(r"(/|~/|\.\./)(?!tmp/?$|(dev|proc)\b)\w", word))
        return sorted(path for path in paths if os.path.exists(os.path.expanduser(path)) or path.startswith(".."))

    @property
    def files(self) -> dict[str, str]:
        """The text of each file that the case holds. The marks have become comments for the reader."""
        comments: dict[int, str] = {}
        labels = {
            REPORTED_AT: f"check reports {self.symptom.rule} here",
            RAISED_AT: f"{self.symptom.name} is raised here",
        }
        for label, mark in sorted(self.target.marks, key=lambda place: place[0] == REPORTED_AT):
            comments.setdefault(mark or 0, labels.get(label, f"a rank hangs here, in {label}"))
        return {
            path: marks.replace_marks(text, comments) for path, text in self.program.files.items()
        } | self.configuration

    def _case_toml(self) -> str:
        program = self.program
        record = {"format": 1, "title": self.title, **launch_keys(program), "trains": False}
        record |= {} if self.joins_process_group else {"process_group": False}
        requires = {"modules": self.modules, "files": sorted(program.links), "gpus": int(program.uses_gpus)}
        record |= {"requires": needed} if (needed := {key: value for key, value in requires.items() if value}) else {}
        expect = tomli_w.dumps(expectation(self.symptom, self.target, self.scrubber))
        return f"{tomli_w.dumps(record)}\n[[expect]]\n{expect}"

    def write(self, folder: Path, with_links: bool = False) -> None:
        """Write the case without its page. A link would reveal the user's paths, so only a temporary copy has them."""
        files = self.files | {"case.toml": self._case_toml()}
        replace(self.program, files=files, links=self.program.links if with_links else {}).write(folder)
