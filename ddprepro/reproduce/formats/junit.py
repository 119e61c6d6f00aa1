"""JUnit XML reports."""

import io

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from ddprepro.reproduce.formats.lines import case_text, placement_label
from ddprepro.reproduce.results.model import AnyReport, CaseResult, RunReport, Verdict
from ddprepro.text import one_line, printable


def _mark(test: TestCase, kind: type, message: str, details: str = "") -> None:
    result = kind(one_line(message, 1000))
    # GitLab shows an element's text, and not its attributes.
    result.text = printable(f"{message}\n{details}".strip())
    test.result = [result]


def _test(run: RunReport, case: CaseResult) -> TestCase:
    # GitLab drops tests with equal names, and ignores properties.
    where = run.environment_of(case)
    setting = f"torch {where.torch}, {placement_label(case)}, {where.world_size} ranks"
    test = TestCase(one_line(f"{case.id} [{setting}]"), "ddprepro", case.seconds)
    message, details = f"{case.verdict.value}: {case.reason}", case_text(case)
    if case.failed:
        _mark(test, Error if case.verdict is Verdict.ERROR else Failure, message, details)
    elif case.verdict is Verdict.SKIPPED:
        _mark(test, Skipped, message, details)
    else:
        test.system_out = printable(f"{message}\n{details}")
    return test


def render(report: AnyReport) -> str:
    document = JUnitXml("ddprepro")
    for run in report.runs:
        suite = TestSuite(one_line(run.describe_environments(), 1000))
        suite.add_testcases([_test(run, case) for case in run.cases])
        if run.error or run.interrupted:  # or an unfinished run would look green
            test = TestCase(one_line(f"the whole run [torch {run.environment.torch}]"), "ddprepro", 0)
            _mark(test, Error, run.error or "interrupted")
            suite.add_testcase(test)
        document.add_testsuite(suite)
    document.update_statistics()
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue().decode() + "\n"
