"""The wording of a result, shared by the terminal, JUnit and Markdown."""

from collections.abc import Sequence

from ddprepro.report.model import AnyReport, CaseResult, RunReport, ScriptResult, Verdict


def placement_label(case: CaseResult, with_torch: bool = False) -> str:
    if not case.device:
        return "not run"
    torch = f"torch {case.torch}, " if with_torch else ""
    return f"{torch}{case.device}/{case.backend}" + (" only" if case.cpu_only else "")


def seconds_taken(case: CaseResult) -> float:
    return case.seconds if case.elapsed is None else case.elapsed


def script_lines(script: ScriptResult, with_command: bool) -> list[str]:
    if script.outcome in ("not_run", "error"):
        return [f"not run: {script.seen}"]
    timing = f"({script.seconds:.1f} s)"
    first, *rest = script.seen.split("\n")
    if script.outcome == "unexpected":
        lines = [f"expected: {script.expected}", f"seen:     {first} {timing}", *(f"{'':10}{line}" for line in rest)]
    else:
        lines = [f"{script.does + ': ' if script.does else ''}{first} {timing}", *rest]
    if script.warm_disagreement:
        lines.append("warm and cold disagree. Cold, by the real command, decides and is shown above.")
        lines += f"Warm, in a fork of a process that had imported torch: {script.warm_disagreement}".splitlines()
    if script.logs:
        lines.append(f"logs: {' '.join(script.logs)}")
    if with_command or script.outcome == "unexpected":
        lines.append(f"$ {script.command}")
    return lines


def case_lines(case: CaseResult, all_commands: bool = False) -> list[str]:
    width = max((len(script.name) for script in case.scripts), default=0)
    first_run = next((script for script in case.scripts if script.start), None)
    lines = [f"--strict: {case.strict_failure}"] if case.strict_failure else []
    for script in case.scripts:
        for number, line in enumerate(script_lines(script, all_commands or script is first_run)):
            lines.append(f"{'' if number else script.name:{width}}  {line}")
    return lines


def _cell(run: RunReport, case_id: str) -> str:
    case = next((case for case in run.cases if case.id == case_id), None)
    if not case:
        return "not run"
    if case.strict_failure:
        return f"{case.verdict.value} (--strict)"
    if case.verdict is Verdict.UNAFFECTED and case.reason.startswith("fixed upstream"):
        return "fixed upstream"
    wrong_result = case.verdict is Verdict.REPRODUCED and any(s.returncode == 0 for s in case.scripts[:1])
    return "reproduced (silent)" if wrong_result else case.verdict.value


def matrix_rows(report: AnyReport, order: Sequence[str] = ()) -> list[list[str]]:
    """A header, then one row for each case."""
    ids = dict.fromkeys([*order, *(case.id for run in report.runs for case in run.cases)])
    header = ["case", *(run.environment.torch for run in report.runs)]
    return [header, *([case_id, *(_cell(run, case_id) for run in report.runs)] for case_id in ids)]
