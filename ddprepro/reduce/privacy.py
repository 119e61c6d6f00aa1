"""Removes tokens, home paths and the host name from everything that goes into a case."""

import json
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
_ANY_HOME = r"(?:(?:/[\w.-]+)*?/home/|/Users/|[A-Z]:[\\/]+Users[\\/]+)[\w.-]*\w"
_PATH_START = r"(?:(?<![\w.-])|(?<=\\[nt])|(?<=-[A-Z]))"  # A path may also follow an escape, or a flag such as -I.
_PATH_END = r"(?![\w-]|\.\w)"
_MIN_SECRET_CHARACTERS = 4
# These are too common to mask, but they are reason enough not to copy a value into the script.
_DOUBTFUL_NAME = re.compile(r"(?i)pass(?!ed)|pwd|secret|token(?!iz|s)|key(?!s)|auth|credential")
_RANDOM_WORD = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16,}")
_SETTING = re.compile(r"""([\w.-]+)["']?[ \t]*[:=][ \t]*(?:"([^"\n]*)"|'([^'\n]*)'|([^\s"'{\[#]\S*))""")


def _name_of_value(tree: Tree, string: cst.CSTNode) -> str:
    """Return the variable, parameter, key or option to which a string is given, or "" if there is none."""
    parent = tree.parent(string)
    if isinstance(parent, cst.Arg) and isinstance(call := tree.parent(parent), cst.Call):
        first = call.args[0]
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
        self._doubtful: set[str] = set()
        self._home = (variables.get("HOME") or os.path.expanduser("~")).rstrip("/")
        folders = [(re.escape(path), new) for path, new in ((str(cwd), "."), (self._home, _HOME_FOLDER)) if path[1:]]
        hosts = sorted({socket.gethostname(), socket.gethostname().partition(".")[0]} - {"localhost", ""}, reverse=True)
        self._replacements = [
            *((_PATH_START + path + _PATH_END, new) for path, new in [*folders, (_ANY_HOME, _HOME_FOLDER)]),
            *((rf"(?:(?<![^\W_])|(?<=\\[nt])){re.escape(host)}(?![^\W_])", "localhost") for host in hosts),
        ]

    def learn(self, source: str, value: str) -> None:
        """Remember a value if a name in its source, such as the expression that gave it, shows that it is a secret."""
        if len(value) < _MIN_SECRET_CHARACTERS or value in source:
            return
        names = [f"_{name}" for name in re.findall(r"\w[\w-]*", source)]  # The masker needs a prefix before "pass".
        if any(self._masker.text(f'{name} = "{value}"').endswith(f'"{MASK}"') for name in names):
            self._secrets.add(value)
        elif _DOUBTFUL_NAME.search(source):
            self._doubtful.add(value)

    def may_be_secret(self, constant: str) -> bool:
        """Return True for the code of a constant that should not be copied from the user's files into the script."""
        has_doubtful_key = any(_DOUBTFUL_NAME.search(key) for key in re.findall(r'"([^"]*)": "', constant))
        has_known_value = any(f'"{value}"' in constant for value in self._doubtful | self._secrets)
        return has_doubtful_key or has_known_value or ('"' in constant and bool(_RANDOM_WORD.search(constant)))

    def configuration(self, text: str) -> str:
        """Scrub a configuration file, whose values need no quotes. In YAML, none can start with the usual mask."""
        for name, *values in _SETTING.findall(text):
            self.learn(name, "".join(values))
        return self.text(text) if MASK in text else self.text(text).replace(MASK, "masked")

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
                new = self.text(string.value)
                return string.with_changes(value=new if new.count("\\") == string.value.count("\\") else MASK)
            old = string.evaluated_value
            new = self.text(value := old if isinstance(old, str) else old.decode("latin-1"))
            if new == value:
                return string
            return cst.SimpleString(
                json.dumps(new, ensure_ascii=False) if isinstance(old, str) else ascii(new.encode())
            )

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
            links={self.text(name): path for name, path in program.links.items()},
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
