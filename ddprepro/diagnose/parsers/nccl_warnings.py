"""Finding NCCL's warnings in a log. They often give the reason for a failure that torch's own error leaves out."""

import re
from collections.abc import Iterator

from ddprepro.diagnose.events import NcclWarning
from ddprepro.diagnose.reading.log_window import LogWindow
from ddprepro.text import one_line

_WARNING = r"(?:NCCL WARN|(Last [Ee]rror:)) +([^\n]{8,})"
# If torch's "Last error:" is empty, the line after it is not from NCCL.
_NOT_FROM_NCCL = r"Exception raised|Error: |This may|terminate called|Last |^[a-z]+: |%\|"
# The warnings on the first two lines are harmless. Those on the last are only results of an earlier warning.
_UNINFORMATIVE = (
    r"Failed to open libibverbs|Unable to (?:open|query) (?:device|port)|ibv_open_device|Could not find (?:real|a) path"
    r"|XML topology|is being ignored|User asked for|async event|wrong magic|NET/OFI"
    r"|Proxy Call to rank|\[Proxy Service|\[Service thread\]|while polling for opId|abort state|commReclaim"
)


def find_warnings(window: LogWindow) -> Iterator[NcclWarning]:
    if "NCCL WARN" in window.text or "Last " in window.text:
        for match in re.finditer(_WARNING, re.sub(r"(?<=Last error:)\n", " ", window.text)):
            last_error_label, message = match.groups()
            is_unrelated = last_error_label and (
                re.search(_NOT_FROM_NCCL, message) or window.next_writer_start(match.start(), match.end()) < match.end()
            )
            if not is_unrelated and not re.search(_UNINFORMATIVE, message):
                quote = window.quote(window.position(match.start()))
                yield NcclWarning(not last_error_label, quote, one_line(message, 200))
