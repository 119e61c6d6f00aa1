"""Reduces how the program is started: its ranks, arguments, variables, cells, step limit, and the files beside it."""

import os
import re
from dataclasses import replace

import libcst as cst

from ddprepro.reduce.passes.offer import until_unchanged
from ddprepro.reduce.program import Program
from ddprepro.reduce.project import READ_AT_IMPORT
from ddprepro.reduce.search import Choices, Search
from ddprepro.reduce.syntax import Edit, apply_edits, code_of, replace_with, trees_of

# These keywords and variables give the number of ranks in torch, Lightning and Accelerate.
RANK_COUNT_NAMES = ("nprocs", "world_size", "devices", "num_processes")
_MAX_ENTRIES_TO_TRY = 8
_MAX_DEPTH = 3


def with_ranks(program: Program, ranks: int) -> Program:
    """Return the program with another number of ranks, both for its launcher and where its source gives that number."""
    trees, edits = trees_of(program), []
    for path, tree in trees.items():
        pairs = [(argument.keyword, argument.value) for argument in tree.find(cst.Arg) if argument.keyword]
        pairs += [(assignment.targets[0].target, assignment.value) for assignment in tree.find(cst.Assign)]  # type: ignore[misc]
        for name, value in pairs:
            is_own_count = program.launcher != "torchrun" or isinstance(value, cst.Integer)
            if code_of(name).rpartition(".")[2].lower() in RANK_COUNT_NAMES and is_own_count:
                edits.append(Edit.of(path, value, replace_with(str(ranks))))
    return replace(apply_edits(program, trees, edits), ranks=ranks)


def use_fewer_ranks(search: Search) -> None:
    """Use the fewest ranks that fail, but at least two."""
    for ranks in (2, 3, 4, 8):
        if ranks >= search.best.ranks or search.try_candidate(with_ranks(search.best, ranks)):
            return


def _options(args: list[str]) -> list[range]:
    """Return the positions of each option together with its values, and of each other argument."""
    starts = [
        index
        for index, word in enumerate(args)
        if not index or re.match(r"--?[A-Za-z]|[\w.+]+=", word) or not re.fullmatch(r"-[^=]*", args[index - 1])
    ]
    return [range(start, end) for start, end in zip(starts, [*starts[1:], len(args)], strict=False)]


def drop_arguments(search: Search) -> None:
    program = search.best

    def without(dropped: list[range]) -> Program:
        return replace(
            program,
            args=[word for index, word in enumerate(program.args) if not any(index in option for option in dropped)],
        )

    search.choose(Choices(_options(program.args), without, together=True))


def without_variables(program: Program, names: list[str]) -> Program:
    return replace(program, env={name: value for name, value in program.env.items() if name not in names})


def drop_variables(search: Search) -> None:
    program = search.best
    names = [name for name in program.env if not (search.runner.is_warm and READ_AT_IMPORT.match(name))]
    search.choose(Choices(names, lambda dropped: without_variables(program, dropped), together=True))


def drop_cell_lines(search: Search) -> None:
    program = search.best
    cells = [cell.split("\n") for cell in program.cells or []]

    def without(dropped: list[tuple[int, int]]) -> Program:
        kept = (
            "\n".join(line for index, line in enumerate(cell) if (number, index) not in dropped)
            for number, cell in enumerate(cells)
        )
        return replace(program, cells=[cell for cell in kept if cell.strip()] or [""])

    lines = [(number, index) for number, cell in enumerate(cells) for index in range(len(cell))]
    search.choose(Choices(lines, without, together=True))


def drop_step_limit(search: Search) -> None:
    if search.best.steps:
        search.try_candidate(replace(search.best, steps=None))


def _drop_needless_links(search: Search, names: list[str]) -> None:
    program = search.best

    def without(dropped: list[str]) -> Program:
        return replace(program, links={name: path for name, path in program.links.items() if name not in dropped})

    search.choose(Choices(names, without, together=True))


def drop_unnamed_links(search: Search) -> None:
    """Drop the files that the program does not name. Without one that it names, it might use slower defaults."""
    _drop_needless_links(search, [name for name in search.best.links if name not in search.best.named_links])


@until_unchanged
def drop_links(search: Search) -> None:
    """Find out which of the user's other files the program needs. In a small folder, each file is tried."""
    _drop_needless_links(search, list(search.best.links))
    links: dict[str, str] = {}
    for name, path in search.best.links.items():
        entries = sorted(os.listdir(path)) if os.path.isdir(path) and os.access(path, os.R_OK) else []
        is_small = 0 < len(entries) <= _MAX_ENTRIES_TO_TRY and name.count("/") < _MAX_DEPTH
        links |= {f"{name}/{entry}": f"{path}/{entry}" for entry in entries} if is_small else {name: path}
    search.try_candidate(replace(search.best, links=links))
