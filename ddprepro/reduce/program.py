"""The Program class, which holds one version of the job that is being reduced."""

import json
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

SCRIPT = "broken.py"


@dataclass(frozen=True)
class Program:
    """A script with its modules, and how it is started. All paths are relative to the folder in which it runs."""

    files: dict[str, str]  # the source of SCRIPT and of each module, with the marks of reduce/marks.py
    launcher: Literal["python", "torchrun", "notebook"]
    ranks: int
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    cells: list[str] | None = None  # as in case.toml
    links: dict[str, str] = field(default_factory=dict)  # the user's other files, each with its original path
    rendezvous_env: bool = False
    steps: int | None = None  # the step limit of a job that does not end by itself
    uses_gpus: bool = False

    @property
    def key(self) -> str:
        """A string that is equal only for equal programs."""
        return json.dumps(asdict(self), sort_keys=True)

    @property
    def text(self) -> str:
        """The source, the cells, the arguments and the values of the variables, for searching."""
        return "\n".join([*self.files.values(), *(self.cells or []), *self.args, *self.env.values()])

    @property
    def named_links(self) -> dict[str, str]:
        """The links whose file names occur in the program."""
        return {name: path for name, path in self.links.items() if Path(name).name in self.text}

    @property
    def line_count(self) -> int:
        return sum(len(text.splitlines()) for text in self.files.values())

    @property
    def module_paths(self) -> dict[str, str]:
        """The path of each of the user's modules, by the name under which it is imported."""
        modules = (path for path in self.files if path != SCRIPT)
        return {path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path for path in modules}

    def is_own_module(self, name: str) -> bool:
        """Return True if a dotted name is one of the user's modules, or a package that holds one."""
        return any(f"{module}.".startswith(f"{name}.") for module in self.module_paths)

    def is_third_party(self, name: str) -> bool:
        top_name = name.partition(".")[0]
        return top_name not in sys.stdlib_module_names and not self.is_own_module(top_name)

    def with_files(self, changed: dict[str, str]) -> "Program":
        return replace(self, files=self.files | changed)

    def write(self, folder: Path) -> None:
        """Write the source files into a folder, and link the other files there."""
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        linked: list[Path] = []
        for name, original in sorted(self.links.items()):
            link = folder / name
            if (
                not any(parent in linked for parent in link.parents) and not link.exists()
            ):  # Never write through a link.
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(original)
                linked.append(link)
