"""Puts the collectives of a process group side by side, with one column for each set of ranks that agree."""

from ddprepro.check.grouping import group_by
from ddprepro.check.hangs.collective_matching import process_groups
from ddprepro.check.hangs.collective_table import describe_arguments
from ddprepro.check.report import CollectiveCell, CollectiveColumn, CollectiveGrid
from ddprepro.check.rule_result import MismatchPosition
from ddprepro.evidence.collectives import CollectiveHistory, file_name
from ddprepro.evidence.recording import Recording
from ddprepro.probe.protocol import NEW_GROUP
from ddprepro.text import format_ranks, one_line

_MAX_GROUPS = 16
_MAX_COLUMNS = 12
_ROWS_BEFORE = 5
_ROWS_AFTER = 2


def _cell(history: CollectiveHistory, number: int) -> CollectiveCell:
    collective = history.get(number)
    if not collective:
        return CollectiveCell("not called" if number > history.count else "no longer in the log")
    site = collective.site
    location = one_line(f"{file_name(site.frame)}:{site.frame.line}", 80) if site.stack else ""
    via = "" if site.via == collective.arguments.operation else one_line(site.via, 60)
    return CollectiveCell(one_line(describe_arguments(collective), 100), True, via, location, collective.is_unfinished)


def _title(history: CollectiveHistory) -> str:
    log = history.log
    if log.name == NEW_GROUP:
        return "Calls of new_group"
    if log.members:
        return f"The process group of {format_ranks(log.members)}"
    return "The default process group" if log.name == "1" else "A non-default process group of all ranks"


def _grid(histories: list[CollectiveHistory], number: int, is_mismatch: bool) -> CollectiveGrid:
    """Return the rows around one collective.

    If there are too many columns, those that differ at that collective are kept first. Among them, the largest set of
    ranks and the smallest sets are kept.
    """
    last = min(number + _ROWS_AFTER, max(number, *(history.count for history in histories)))
    numbers = list(range(max(1, number - _ROWS_BEFORE), last + 1))
    rows = [(history.rank, tuple(_cell(history, each) for each in numbers)) for history in histories]
    columns = [
        CollectiveColumn([rank for rank, _ in alike], list(alike[0][1])) for alike in group_by(rows, lambda row: row[1])
    ]
    *smaller, largest = sorted(columns, key=lambda column: len(column.ranks))
    sides = group_by([largest, *smaller], lambda column: column.cells[number - numbers[0]])
    columns = [side[0] for side in sides] + [column for side in sides for column in side[1:]]
    shown = sorted(columns[:_MAX_COLUMNS], key=lambda column: column.ranks)
    omitted = sorted(rank for column in columns[_MAX_COLUMNS:] for rank in column.ranks)
    return CollectiveGrid(_title(histories[0]), numbers, shown, number if is_mismatch else None, omitted)


def grid_at_mismatch(mismatch: MismatchPosition) -> CollectiveGrid:
    return _grid(mismatch.histories, mismatch.number, is_mismatch=True)


def last_collectives(recording: Recording) -> tuple[list[CollectiveGrid], int]:
    """Return the last collectives of the first process groups, and the number of the other groups.

    The rows end near the last collective of the rank that is furthest behind. The groups with such a rank come first.
    """
    groups = [group for group in process_groups(recording) if any(history.count for history in group)]
    groups.sort(key=lambda group: len({history.count for history in group}) == 1)
    grids = [_grid(group, max(1, min(history.count for history in group)), False) for group in groups[:_MAX_GROUPS]]
    return grids, len(groups) - len(grids)
