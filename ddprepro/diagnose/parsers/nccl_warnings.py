"""NCCL's own warning, which holds the reason that torch's error leaves out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ddprepro.diagnose.model import Quote
from ddprepro.diagnose.parsers.exceptions import NEXT_RECORD
from ddprepro.diagnose.reading.log_window import Passage
from ddprepro.text import one_line

_WARNING = r"(?:NCCL WARN|(Last [Ee]rror:)) +([^\n]{8,})"
# After an empty "Last error:" comes some other line.
_NOT_FROM_NCCL = r"Exception raised|Error: |This may|terminate called|Last |^[a-z]+: |%\|"
# NCCL goes on after the first of these, and the rest only follow from a warning elsewhere.
_SAYS_NOTHING = (
    r"Failed to open libibverbs|Unable to (?:open|query) (?:device|port)|ibv_open_device|Could not find (?:real|a) path"
    r"|XML topology|is being ignored|User asked for|async event|wrong magic|NET/OFI"
    r"|Proxy Call to rank|\[Proxy Service|\[Service thread\]|while polling for opId|abort state|commReclaim"
)


@dataclass(frozen=True, order=True)
class NcclWarning:
    """The most telling sorts first."""

    is_apart: bool  # from the error; one that torch repeats in its error is surely about it
    quote: Quote
    text: str


def find_warnings(passage: Passage) -> Iterator[NcclWarning]:
    if "NCCL WARN" in passage.text or "Last " in passage.text:
        text = re.sub(r"(?<=Last error:)\n", " ", passage.text)
        for found in re.finditer(_WARNING, text):
            said = found[2]
            is_other = found[1] and (
                NEXT_RECORD.search(said)
                or re.search(_NOT_FROM_NCCL, said)
                or passage.other_writer(found.start(), found.end()) < found.end()
            )
            if not is_other and not re.search(_SAYS_NOTHING, said):
                yield NcclWarning(not found[1], passage.quote(passage.position(found.start())), one_line(said, 200))
