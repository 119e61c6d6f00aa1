"""Renders a run report as JUnit XML."""

import io

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from ddprepro.reproduce.formats.result_text import case_text, placement_label
from ddprepro.reproduce.results.model import AnyReport, CaseResult, RunReport, Verdict
from ddprepro.text import one_line, printable


def _set_result(test: TestCase, result_type: type, message: str, details: str = "") -> None:
    """Mark a test as failed or skipped. The message is repeated as text, because GitLab does not show attributes."""
    result = result_type(one_line(message, 1000))
    result.text = printable(f"{message}\n{details}".strip())
    test.result = [result]


def _test_case(run: RunReport, case: CaseResult) -> TestCase:
    """Return a JUnit test for a case.

    Its name includes the environment, because GitLab drops tests that have the same name and ignores properties.
    """
    environment = run.environment_of(case)
    label = f"torch {environment.torch}, {placement_label(case)}, {environment.world_size} ranks"
    test = TestCase(one_line(f"{case.id} [{label}]"), "ddprepro", case.seconds)
    message, details = f"{case.verdict.value}: {case.reason}", case_text(case)
    if case.failed:
        _set_result(test, Error if case.verdict is Verdict.ERROR else Failure, message, details)
    elif case.verdict is Verdict.SKIPPED:
        _set_result(test, Skipped, message, details)
    else:
        test.system_out = printable(f"{message}\n{details}")
    return test


def render(report: AnyReport) -> str:
    document = JUnitXml("ddprepro")
    for run in report.runs:
        suite = TestSuite(one_line(run.describe_environments(), 1000))
        suite.add_testcases([_test_case(run, case) for case in run.cases])
        if run.error or run.interrupted:  # without this test, an unfinished run would appear to pass
            test = TestCase(one_line(f"the whole run [torch {run.environment.torch}]"), "ddprepro", 0)
            _set_result(test, Error, run.error or "interrupted")
            suite.add_testcase(test)
        document.add_testsuite(suite)
    document.update_statistics()
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue().decode() + "\n"
