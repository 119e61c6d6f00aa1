"""What merge does. It imports nothing that needs Linux."""

from ddprepro.report.console import open_console
from ddprepro.report.files import Destinations
from ddprepro.report.merge import merge_files
from ddprepro.report.model import MatrixReport
from ddprepro.report.terminal import RunDisplay
from ddprepro.supervise.signals import ignore_interrupts


def merge_request(paths: list[str], destinations: Destinations) -> int:
    report = merge_files(paths)
    name_torch = any(run.environments for run in report.runs)
    display = RunDisplay(open_console(stderr=destinations.use_stdout), brief=True, name_torch=name_torch)
    for run in report.runs:
        for environment in run.environments or [run.environment]:
            display.header(environment)
        for case in run.cases:
            display.case(case)
        display.summary(run)
    if isinstance(report, MatrixReport):
        display.matrix(report)
    ignore_interrupts()
    destinations.write(report)
    return int(report.failed or report.interrupted)
