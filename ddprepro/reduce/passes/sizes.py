"""Replaces large whole numbers with small ones, in the source and in the arguments."""

import re
from collections import defaultdict
from dataclasses import replace

import libcst as cst

from ddprepro.reduce.passes.offer import offer_edits
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Choices, Search
from ddprepro.reduce.syntax import Edit, Tree, code_of, replace_with, trees_of

_SMALL_SIZES = (2, 8, 32, 256)
_LEAST_GAIN = 4  # A number is replaced only if it is more than this many times as large.
_NOT_A_SIZE = re.compile(r"(?i)port\b|timeout|timedelta|seed|sleep")


def _is_size(tree: Tree, number: cst.Integer) -> bool:
    holders = (node for node in tree.ancestors(number) if isinstance(node, cst.Param | cst.BaseSmallStatement))
    return not _NOT_A_SIZE.search(code_of(next(holders, number)))


def shrink_sizes(search: Search) -> None:
    """Equal numbers change together, because they are often the two sides of one dimension."""
    places = defaultdict(list)
    for path, tree in trees_of(search.best).items():
        for number in tree.find(cst.Integer):
            if _is_size(tree, number):
                places[number.evaluated_value].append((path, number))
    for_each_size = [(size, value) for size in _SMALL_SIZES for value in sorted(places, reverse=True)]
    edits = [
        Edit([(path, number, replace_with(str(size))) for path, number in places[value]])
        for size, value in for_each_size
        if value > _LEAST_GAIN * size
    ]
    offer_edits(search, edits)


def shrink_arguments(search: Search) -> None:
    program = search.best
    choices = []
    for size in _SMALL_SIZES:
        for index, word in enumerate(program.args):
            match = re.fullmatch(r"(.*=|)(\d{1,12})", word)
            if (
                match
                and int(match[2]) > _LEAST_GAIN * size
                and not _NOT_A_SIZE.search(match[1] or program.args[index - 1])
            ):
                choices.append((index, f"{match[1]}{size}"))

    def smaller(chosen: list[tuple[int, str]]) -> Program:
        words = dict(reversed(chosen))
        return replace(program, args=[words.get(index, word) for index, word in enumerate(program.args)])

    search.choose(Choices(choices, smaller))
