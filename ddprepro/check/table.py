"""The ranks' last calls before a parting, side by side."""

from ddprepro.check.lineup import Parting, Side
from ddprepro.evidence.calls import Call
from ddprepro.text import one_line

MARK = "| "  # a line of evidence that begins so keeps its spaces
_MOST_COLUMNS = 3
_MOST_FURTHER = 1


def describe_arguments(call: Call) -> str:
    one = call.arguments
    words = [one.operation, one.dtype + one.shape.replace(" ", "")]
    words += [one.reduce] * (one.reduce not in ("", "SUM")) + [f"root={one.root}"] * (one.root >= 0)
    return " ".join(filter(None, [*words, repr(one.key) if one.key else ""]))


def _cell(side: Side, number: int) -> str:
    call = side.history.call(number)
    if not call:
        return "-" if number > side.history.count else "?"
    line = f"{call.site.frame.file.rpartition('/')[2]}:{call.site.frame.line}" if call.site.stack else ""
    return one_line(f"{describe_arguments(call)} {line}{' (unfinished)' * call.is_unfinished}", 80)


def side_by_side(parting: Parting) -> list[str]:
    sides = sorted(
        [*parting.sides[: _MOST_COLUMNS - 1], *parting.sides[_MOST_COLUMNS - 1 :][-1:]], key=lambda s: s.ranks
    )
    last = min(parting.number + _MOST_FURTHER, max(side.history.count for side in sides))
    rows = [["call", *(one_line(side.name, 30) for side in sides)]]
    for number in range(parting.shown.start, max(last, parting.number) + 1):
        rows.append([f"{'> ' * (number == parting.number)}{number}", *(_cell(side, number) for side in sides)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [MARK + "  ".join([row[0].rjust(first), *map(str.ljust, row[1:], widths)]).rstrip() for row in rows]
    others = len(parting.sides) - len(sides)
    return lines + [f"{others} more sets of ranks differ from these"] * bool(others)
