"""The order of the passes. Those that delete much at once, or that make each trial quicker, come first."""

import contextlib
from collections.abc import Callable

from ddprepro.reduce.layout import tidy
from ddprepro.reduce.passes import (
    data,
    expressions,
    inlining,
    launch,
    merge,
    parameters,
    settings,
    sizes,
    statements,
    unused,
)
from ddprepro.reduce.program import Program
from ddprepro.reduce.search import Search
from ddprepro.reduce.syntax import INVALID_EDIT

Pass = Callable[[Search], None]
Stage = tuple[str, list[Pass]]  # The text is shown as progress.
_RUNS_AFTER_A_STAGE = 2
_CONFIRMATIONS_AFTER_A_LOSS = 3


def tidied(program: Program) -> Program:
    return program.with_files({path: tidy(text) for path, text in program.files.items()})


_CLEAN_UP: list[Pass] = [unused.delete_unused, parameters.delete_parameters, unused.delete_unused, unused.delete_files]
_LAUNCH: list[Pass] = [launch.drop_variables, launch.drop_cell_lines, launch.drop_step_limit]
_ONCE: list[Stage] = [
    ("Finding the variables and ranks that it needs", [*_LAUNCH, launch.use_fewer_ranks]),
    ("Deleting code that did not run", [statements.delete_not_run, expressions.delete_annotations]),
    ("Deleting output and unused code", [statements.delete_output, unused.delete_unused]),
    ("Putting in the values of settings", [settings.put_in_values, launch.drop_arguments, *_CLEAN_UP]),
    ("Merging the modules", [merge.merge_modules]),
    ("Shrinking sizes", [sizes.shrink_sizes, sizes.shrink_arguments, launch.drop_step_limit]),
    ("Generating the data", [data.generate_data, *_CLEAN_UP, launch.drop_links]),
]
_REPEATED: list[Stage] = [
    ("Deleting statements", [statements.delete_statements, *_CLEAN_UP, merge.merge_modules]),
    ("Removing conditions and loops", [statements.unwrap_blocks, statements.delete_not_run, *_CLEAN_UP]),
    ("Putting in values", [settings.put_in_values, launch.drop_arguments, data.generate_inputs, *_CLEAN_UP]),
    ("Simplifying expressions", [expressions.simplify_expressions, *_CLEAN_UP, sizes.shrink_sizes]),
    ("Finding the files that it still needs", [launch.drop_links, *_LAUNCH]),
    ("Inlining", [inlining.inline, expressions.drop_unused_targets]),
]


def _run_stage(search: Search, passes: list[Pass]) -> None:
    """Run the passes. If the failure has begun to come and go, as when a seed is deleted, undo them and be stricter."""
    start, timeouts = len(search.history), search.timeouts
    for run_pass in passes:
        with contextlib.suppress(*INVALID_EDIT):
            run_pass(search)
    if len(search.history) > start:
        search.history[-1] = tidied(search.best)
    elif search.timeouts == timeouts:
        return
    trials = search.measure(search.best, _RUNS_AFTER_A_STAGE)
    if search.failure_rate < 1 or all(trial.symptom_of(search.target) for trial in trials):
        return
    del search.history[start:]
    search.forget_results()
    if search.confirmations == 1:
        search.confirmations = _CONFIRMATIONS_AFTER_A_LOSS
        _run_stage(search, passes)


def _size(program: Program) -> tuple[int, int]:
    return program.line_count, sum(map(len, program.files.values())) + len(program.args) + len(program.links)


def reduce_fully(search: Search, announce: Callable[[str], None]) -> None:
    """Run the stages until a whole round makes the program no smaller. Raise OutOfTime at the deadline."""
    stages, size = _ONCE + _REPEATED, None
    while size is None or _size(search.best) < size:
        size = _size(search.best)
        for title, passes in stages:
            announce(title)
            _run_stage(search, passes)
        stages = _REPEATED
