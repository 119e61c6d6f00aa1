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
from ddprepro.reduce.syntax import Change, code_of, parse

HOME_FOLDER = "home"  # A path under the user's home becomes a path under this folder of the case.
_OTHER_HOMES = r"/(?:home|Users)/[^/\s'\"]+"


class Scrubber:
    """Rewrites text so that it can be published."""

    def __init__(self, command: list[str], variables: dict[str, str], cwd: Path) -> None:
        self._masker = Masker(command, variables)
        self._home = variables.get("HOME") or os.path.expanduser("~")
        folders = {str(cwd): ".", self._home.rstrip("/"): HOME_FOLDER}
        hosts = sorted({socket.gethostname(), socket.gethostname().partition(".")[0]} - {"localhost", ""}, reverse=True)
        self._replacements = [
            *((rf"(?<![\w/.-]){re.escape(path)}(?![\w.-])", new) for path, new in folders.items() if len(path) > 1),
            (rf"(?<![\w/.-]){_OTHER_HOMES}", HOME_FOLDER),
            *((rf"(?<![^\W_]){re.escape(host)}(?![^\W_])", "localhost") for host in hosts),
        ]

    def text(self, text: str, replacement: str | None = None) -> str:
        """Return the text without its private parts. By default, a path or a host name stays a usable one."""
        text = self._masker.text(text)
        for pattern, usable in self._replacements:
            text = re.sub(pattern, replacement or usable, text)
        return text

    def _value(self, value: str, context: str) -> str:
        """Scrub a value, which the text around it may show to be a secret."""
        is_secret = value and value in context and value not in self._masker.text(context)
        return MASK if is_secret and self._masker.text(value) == value else self.text(value)

    def source(self, text: str) -> str:
        """Scrub the strings of a source file."""
        tree = parse(text)
        changes: dict[cst.CSTNode, Change] = {}
        strings: list[cst.SimpleString | cst.FormattedStringText] = tree.find(
            cst.SimpleString | cst.FormattedStringText
        )
        for string in strings:
            holder = next(
                node
                for node in tree.ancestors(string)
                if isinstance(node, cst.BaseSmallStatement | cst.Param | cst.BaseStatement | cst.Decorator)
            )
            old = string.raw_value if isinstance(string, cst.SimpleString) else string.value
            new = self._value(old, self._context(old, holder)) if len(old) > 3 else self.text(old)
            if new != old:
                changes[string] = lambda node, old=old, new=new: node.with_changes(value=node.value.replace(old, new))  # type: ignore[misc]
        return tree.edited(changes) if changes else text

    @staticmethod
    def _context(value: str, holder: cst.CSTNode) -> str:
        """Return the code around a string, and the string as the value of each name that it may be the default for."""
        code = code_of(holder)
        named = re.search(
            r"""(?:\(["']-*([\w-]+)["'],.*?|\b(\w+): *[\w\[\]| ]+= *)["']""" + re.escape(value) + "[\"']",
            code,
            re.DOTALL,
        )
        is_default = named and not re.search(r"(help|dest|action|metavar)=$", code[: named.end() - len(value) - 2])
        return f"{named[1] or named[2]} = {json.dumps(value)}" if named and is_default else code

    def program(self, program: Program) -> Program:
        """Scrub a program. The paths that were under the user's home get links, so that it still runs."""
        scrubbed = replace(
            program,
            files={path: self.source(text) for path, text in program.files.items()},
            args=list(map(self.text, self._masker.command(program.args))),
            env={name: self._value(value, f"{name}={value}") for name, value in program.env.items()},
            cells=program.cells and list(map(self.text, program.cells)),
        )
        words = "\n".join([*scrubbed.files.values(), *scrubbed.args, *scrubbed.env.values()])
        names = set(re.findall(rf"(?<![\w/.-]){HOME_FOLDER}/([^/\s'\"]+)", words)) if scrubbed != program else set()
        links = {f"{HOME_FOLDER}/{name}": os.path.join(self._home, name) for name in sorted(names)}
        is_covered = {
            name: any(
                f"{old}/".startswith((f"{name}/", f"{HOME_FOLDER}//")) or old == HOME_FOLDER for old in program.links
            )
            for name in links
        }
        return replace(
            scrubbed,
            links=program.links
            | {name: path for name, path in links.items() if os.path.exists(path) and not is_covered[name]},
        )
