"""The ranks' last calls before a parting, side by side."""

from ddprepro.check.hangs.collective_matching import Mismatch, RanksAtCall
from ddprepro.evidence.collectives import Collective
from ddprepro.probe.protocol import Frame
from ddprepro.text import one_line

MARK = "| "  # a line of evidence that begins so keeps its spaces
_MAX_COLUMNS = 3
_MAX_FURTHER = 1


def describe_arguments(call: Collective) -> str:
    one = call.arguments
    words = [one.operation, one.dtype + one.shape.replace(" ", "")]
    words += [one.reduce] * (one.reduce not in ("", "SUM")) + [f"root={one.root}"] * (one.root >= 0)
    return " ".join(filter(None, [*words, repr(one.key) if one.key else ""]))


def _file_name(frame: Frame) -> str:
    return frame.file.rpartition("/")[2]


def _cell(side: RanksAtCall, number: int, names_files: bool) -> str:
    call = side.history.call(number)
    if not call:
        return "-" if number > side.history.count else "?"
    frame = call.site.frame
    place = f"{one_line(_file_name(frame), 40)}:{frame.line}" if names_files else f"line {frame.line}"
    words = one_line(describe_arguments(call), 60), place * bool(call.site.stack), "(unfinished)" * call.is_unfinished
    return " ".join(filter(None, words))


def side_by_side(parting: Mismatch) -> list[str]:
    sides = sorted([*parting.sides[: _MAX_COLUMNS - 1], *parting.sides[_MAX_COLUMNS - 1 :][-1:]], key=lambda s: s.ranks)
    last = min(parting.number + _MAX_FURTHER, max(side.history.count for side in sides))
    numbers = range(parting.shown.start, max(last, parting.number) + 1)
    shown = (call for side in sides for call in side.history.calls(numbers[0], numbers[-1]) if call.site.stack)
    names_files = len({_file_name(call.site.frame) for call in shown}) > 1
    rows = [["call", *(one_line(side.name, 30) for side in sides)]]
    for number in numbers:
        cells = (_cell(side, number, names_files) for side in sides)
        rows.append([f"{'> ' * (number == parting.number)}{number}", *cells])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [MARK + "  ".join([row[0].rjust(first), *map(str.ljust, row[1:], widths)]).rstrip() for row in rows]
    others = len(parting.sides) - len(sides)
    return lines + [f"{others} more sets of ranks differ from these"] * bool(others)
