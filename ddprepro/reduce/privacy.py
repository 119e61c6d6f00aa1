"""Removes tokens, home paths and the host name from everything that goes into a case."""

import os
import re
import socket
from dataclasses import replace
from pathlib import Path

import libcst as cst

from ddprepro.masking import MASK, Masker
from ddprepro.reduce.program import Program
from ddprepro.reduce.syntax import Change, Tree, code_of, parse

_HOME_FOLDER = "home"  # A path under the user's home becomes a path under this folder of the case.
_ANY_HOME = r"(?:/home/|/Users/|[A-Z]:[\\/]+Users[\\/]+)[^\\/\s'\"]+"
_MIN_SECRET_CHARACTERS = 4


def _name_of_value(tree: Tree, string: cst.CSTNode) -> str:
    """Return the variable, parameter, key or option to which a string is given, or "" if there is none."""
    parent = tree.parent(string)
    if isinstance(parent, cst.Arg):
        first = tree.parent(parent).args[0]  # type: ignore[attr-defined]
        is_default = not parent.keyword or parent.keyword.value == "default"  # as in getenv() and add_argument()
        if is_default and first is not parent and isinstance(first.value, cst.SimpleString):
            return first.value.raw_value
    names = [getattr(parent, field, None) for field in ("keyword", "target", "key", "name")]
    names += [target.target for target in getattr(parent, "targets", [])]
    return next((code_of(name) for name in names if isinstance(name, cst.CSTNode) and name is not string), "")


class Scrubber:
    """Rewrites text so that it can be published.

    Rewriting can move a secret away from the name that gives it away. So each secret that is seen once is remembered.
    """

    def __init__(self, command: list[str], variables: dict[str, str], cwd: Path) -> None:
        self._masker = Masker(command, variables)
        self._secrets: set[str] = set()
        self._home = (variables.get("HOME") or os.path.expanduser("~")).rstrip("/")
        folders = [(re.escape(path), new) for path, new in ((str(cwd), "."), (self._home, _HOME_FOLDER)) if path[1:]]
        hosts = sorted({socket.gethostname(), socket.gethostname().partition(".")[0]} - {"localhost", ""}, reverse=True)
        self._replacements = [
            *((rf"(?<![\w.-]){path}(?![\w.-])", new) for path, new in [*folders, (_ANY_HOME, _HOME_FOLDER)]),
            *((rf"(?<![^\W_]){re.escape(host)}(?![^\W_])", "localhost") for host in hosts),
        ]

    def learn(self, name: str, value: str) -> None:
        """Remember a value if its name shows that it is a secret."""
        assignment = f'{name.lstrip("-")} = "{value}"'
        if len(value) >= _MIN_SECRET_CHARACTERS and self._masker.text(assignment).endswith(f'"{MASK}"'):
            self._secrets.add(value)

    def learn_from(self, program: Program) -> None:
        for tree in map(parse, program.files.values()):
            for string in tree.find(cst.SimpleString):
                self.learn(_name_of_value(tree, string), string.raw_value)
        pairs = [*program.env.items(), *(word.partition("=")[::2] for word in program.args)]
        pairs += [pair for pair in zip(program.args, program.args[1:], strict=False) if not pair[1].startswith("-")]
        for name, value in pairs:
            self.learn(name, value)

    def text(self, text: str, replacement: str | None = None) -> str:
        """Return the text without its private parts. By default, a path or a host name stays a usable one."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
        text = self._masker.text(text)
        for pattern, usable in self._replacements:
            text = re.sub(pattern, replacement or usable, text)
        return text

    def _source(self, text: str) -> str:
        """Scrub the strings of a source file."""

        def scrubbed(string: cst.SimpleString | cst.FormattedStringText) -> cst.CSTNode:
            if isinstance(string, cst.FormattedStringText):
                return string.with_changes(value=self.text(string.value))
            return cst.SimpleString(f"{string.prefix}{string.quote}{self.text(string.raw_value)}{string.quote}")

        tree = parse(text)
        changes: dict[cst.CSTNode, Change] = dict.fromkeys(
            tree.find(cst.SimpleString | cst.FormattedStringText), scrubbed
        )
        return tree.edited(changes)

    def program(self, program: Program) -> Program:
        self.learn_from(program)
        return replace(
            program,
            files={path: self._source(text) for path, text in program.files.items()},
            args=list(map(self.text, program.args)),
            env={name: self.text(value) for name, value in program.env.items()},
            cells=program.cells and list(map(self.text, program.cells)),
        )

    def with_links_to_home(self, scrubbed: Program) -> Program:
        """Add the links through which a scrubbed program finds the files that it names in the user's home."""
        names = sorted(set(re.findall(rf"(?<![\w/.-]){_HOME_FOLDER}/([^/\s'\"]+)", scrubbed.text)))
        linked = {link.split("/")[1] for link in scrubbed.links if link.startswith(f"{_HOME_FOLDER}/")}
        links = {f"{_HOME_FOLDER}/{name}": f"{self._home}/{name}" for name in names if name not in linked}
        return replace(
            scrubbed, links={name: path for name, path in links.items() if os.path.exists(path)} | scrubbed.links
        )
