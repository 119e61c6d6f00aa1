"""Offers edits of the source to the search."""

import functools
from collections.abc import Callable, Iterable

from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Choices, Search
from ddprepro.reduce.syntax import Edit, Tree, apply_edits, trees_of


def offer_edits(
    search: Search,
    edits: Iterable[Edit],
    together: bool = False,
    is_needless: Callable[[Edit, Program], bool] = lambda *_: False,
) -> None:
    """Keep those of the edits that keep the failure. They must be edits of the best program."""
    program, trees = search.best, trees_of(search.best)
    search.choose(Choices(list(edits), lambda kept: apply_edits(program, trees, kept), together, is_needless))


def offer_in_each_file(search: Search, find: Callable[[str, Tree], Iterable[Edit]], together: bool = False) -> None:
    offer_edits(search, [edit for path, tree in trees_of(search.best).items() for edit in find(path, tree)], together)


def until_unchanged(run_pass: Callable[[Search], None]) -> Callable[[Search], None]:
    """Decorate a pass so that it is repeated for as long as it changes the program."""

    @functools.wraps(run_pass)
    def repeated(search: Search) -> None:
        before = None
        while before != search.best:
            before = search.best
            run_pass(search)

    return repeated
