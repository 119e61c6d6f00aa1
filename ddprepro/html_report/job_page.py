"""The HTML report of `check` and `attach`."""

from pathlib import Path

from ddprepro.check import summary_text
from ddprepro.check.report import CheckReport
from ddprepro.evidence.model import last_user_frame
from ddprepro.html_report.findings import findings_to_show
from ddprepro.html_report.rendering import render_page
from ddprepro.html_report.sources import Sources
from ddprepro.masking import Masker
from ddprepro.probe.library_frames import is_library_file


def job_page(report: CheckReport, subcommand: str, masker: Masker, folder: Path) -> str:
    """Return the page. `folder` is the job's working folder, from which the source lines are read."""
    sources = Sources(report.details.frames, folder, masker)
    return render_page(
        "job.html",
        masker,
        report=report,
        subcommand=subcommand,
        findings=findings_to_show(report.findings, report.advice, sources, report.details.mismatches),
        sources=sources,
        text=summary_text,
        last_user_frame=last_user_frame,
        is_library_file=is_library_file,
    )
