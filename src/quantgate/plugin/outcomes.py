"""Keeps pytest's outcome and quantgate's verdicts in step, whatever ends a test."""

from collections.abc import Generator
from typing import Any, NoReturn

import msgspec
import pytest

from quantgate.errors import QuantgateError, Unsupported
from quantgate.plugin.benchmark_hooks import TIMING
from quantgate.plugin.items import checks_of, skip, variant_id
from quantgate.plugin.run import current_run
from quantgate.report.exports import properties
from quantgate.report.failure import failure_note
from quantgate.store.results import Check

_UNUSED = {
    "drift": "the test never looked at its drift: write `assert drift == snapshot`",
    "accuracy": "the test never looked at its scores: write `assert accuracy == snapshot`",
    "speed": "the test never timed anything: call `throughput.measure()`",
}


class Outcomes:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        yield from self._guard(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        yield from self._guard(item)
        for check in self._open_checks(item):
            if not check.metrics:
                check.reason = _UNUSED[check.kind]
                pytest.fail(failure_note(check), pytrace=False)
            check.verdict, check.reason = "pass", "held to the test's own assertions only"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if variant_id(item) and (call.when == "call" or (call.when == "setup" and call.excinfo)):
            checks = list(checks_of(item).values())
            if call.excinfo:
                _explain_by(call.excinfo, checks)
            # Plain data on the report reaches an xdist controller.
            report.quantgate = msgspec.json.encode(checks).decode()
            report.quantgate_timing = item.stash.get(TIMING, "")
            item.user_properties += [pair for check in checks for pair in properties(check)]
        return report

    def _guard(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if not variant_id(item):
            yield
            return
        status = current_run(item.config).status
        status.clear()
        try:
            yield
        except QuantgateError as error:
            problem = error
        else:
            return
        finally:
            status.clear()
        # Out here, so that pytest does not print the error a second time as the context.
        self._end_with(item, problem)

    def _end_with(self, item: pytest.Item, error: QuantgateError) -> NoReturn:
        __tracebackhide__ = True
        reason, *detail = str(error).splitlines()
        note = f"INVALID: {error}"
        for check in self._open_checks(item):
            check.verdict = "skipped" if isinstance(error, Unsupported) else "invalid"
            check.reason = reason
            if detail:
                check.details["error"] = detail
            note = failure_note(check)
        if isinstance(error, Unsupported):
            skip(item, reason)
        pytest.fail(note, pytrace=False)

    def _open_checks(self, item: pytest.Item) -> list[Check]:
        checks = checks_of(item).values() if variant_id(item) else ()
        return [check for check in checks if not check.reason]


def _explain_by(excinfo: pytest.ExceptionInfo[BaseException], checks: list[Check]) -> None:
    """Settle the checks of a test that ended in an exception that was not quantgate's."""
    if any(check.reason and check.verdict != "pass" for check in checks):
        for check in checks:
            check.reason = check.reason or "the test ended before it reached this check"
        return
    message = str(excinfo.value).partition("\n")[0]
    for check in checks:
        if excinfo.errisinstance(pytest.skip.Exception):
            if not check.reason:
                check.verdict, check.reason = "skipped", message or "skipped by the test"
        elif check.metrics and excinfo.errisinstance((AssertionError, pytest.fail.Exception)):
            check.verdict, check.reason = "fail", f"the test's own assertion failed: {message}"
        else:
            check.verdict, check.reason = "invalid", f"{excinfo.typename}: {message}"
