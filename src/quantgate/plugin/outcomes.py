"""Keeps pytest's outcome and quantgate's verdicts in step, whatever ends a test.

# Skipped and unfinished checks

What you deselect with paths, `-k`, `-m` or an option such as `--qg-quant` is left out. Every other
check must end in a verdict.

| What happens | By default | `--qg-allow-skips` | `--qg-strict` |
|---|---|---|---|
| The engine, a mark, the test or a `--benchmark-` option skips it | Fails | Skips | Fails |
| Its parameter list is empty | Fails | Skips | Fails |
| Its whole file skips itself | Fails | Warns | Fails |
| It fails under `xfail` | Expected | Expected | Fails |
| It fails, and the test catches the exception | Fails | Fails | Fails |
| The run stops before it: `-x`, `pytest.exit`, a dead worker | Fails | Fails | Fails |
| An accuracy test has no task | Is refused | Warns | Is refused |

An accuracy test that is marked `qg_tasks_optional`, as the shipped one is, needs a task only if
`-k` or a test path asks for `accuracy`. A test that takes `drift`, `accuracy` or `throughput` and
never uses it fails. If your project has its own `engine` fixture, quantgate leaves those tests
alone. Each check's verdict and metrics are JUnit properties, such as `drift.kl`.
"""

import warnings
from collections.abc import Generator
from typing import Any

import pytest

from quantgate.core.results import Cause, Check, Problem
from quantgate.data.stored import compact
from quantgate.errors import QuantgateError, Unsupported
from quantgate.masking import mask, masked
from quantgate.plugin.benchmark_shim import TIMING
from quantgate.plugin.run import ChecksOfTest, Run, plugin_of, variant_id
from quantgate.report.failure import failure_note
from quantgate.report.figures import printable

_UNUSED = {
    "drift": "the test never looked at its drift: write `assert drift == snapshot`",
    "accuracy": "the test never looked at its scores: write `assert accuracy == snapshot`",
    "speed": "the test never timed anything: call `throughput.measure()`",
}
_IS_LAST_OF_BUILD = pytest.StashKey[bool]()


class InconclusiveWarning(UserWarning):
    """A check had too little data to decide."""


def conclude(item: pytest.Item, check: Check) -> None:
    """Make the check's verdict the test's outcome."""
    __tracebackhide__ = True
    run = plugin_of(item.config, Run)
    run.checks(item).judged[check.kind] = check
    if check.verdict == "skipped":
        _skip(item, check.reason)
    if check.verdict in run.settings.failing_verdicts:
        pytest.fail(failure_note(check), pytrace=False)
    if check.verdict == "inconclusive":
        message, line = f"{check.variant}: {check.reason}", (item.location[1] or 0) + 1
        warnings.warn_explicit(message, InconclusiveWarning, str(item.path), line)


def _skip(item: pytest.Item, reason: str) -> None:
    __tracebackhide__ = True
    if "skipped" in plugin_of(item.config, Run).settings.failing_verdicts:
        pytest.fail(_failed_skip(reason), pytrace=False)
    raise pytest.skip.Exception(reason, _use_item_location=True)


def _failed_skip(reason: str) -> str:
    return (
        f"SKIPPED, which this run counts as a failure: {reason}\nTo leave a check out, deselect it "
        "with -k. To pass with skips, give --allow-skips (in pytest, --qg-allow-skips)."
    )


class Outcomes:
    """The hooks around each test that uses a variant."""

    def __init__(self, config: pytest.Config) -> None:
        self._run = plugin_of(config, Run)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._run.reset_checks(item)
        yield from self._catching_errors(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        yield from self._catching_errors(item)
        for check in self._run.checks(item).open if variant_id(item) else ():
            unused = None if check.metrics else Problem("input", _UNUSED[check.kind])
            conclude(item, self._run.runner.worded(check.judged([], unused)))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        # Under -x, `nextitem` is None though the build has more checks, so nothing may be stored.
        is_stopping = item.session.shouldfail or item.session.shouldstop
        is_last = variant_id(nextitem) != variant_id(item) if nextitem else not is_stopping
        item.stash[_IS_LAST_OF_BUILD] = is_last

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        """Puts the checks on the report as plain data, which reaches an xdist controller."""
        report = yield
        if not variant_id(item):
            return report
        _mask_report(report, item.config)
        if call.when == "teardown" and item.stash.get(_IS_LAST_OF_BUILD, False):
            report.quantgate = compact(self._run.finish_build(variant_id(item)))
        elif call.when == "call" or (call.when == "setup" and call.excinfo):
            checks = self._run.checks(item)
            if call.excinfo:
                self._settle_by_exception(checks, call.excinfo)
            judged = [checks.judged[kind] for kind in checks.specs]
            for check in judged:
                self._enforce(check, report)
            checks.is_excused = hasattr(report, "wasxfail")
            report.quantgate, report.quantgate_timing = compact(judged), item.stash.get(TIMING, "")
            item.user_properties += [pair for check in judged for pair in _junit_properties(check)]
        return report

    def _enforce(self, check: Check, report: pytest.TestReport) -> None:
        """Fail a test that got past a failing verdict by a skip, an xfail or an `except`."""
        settings = self._run.settings
        if report.failed or check.verdict not in settings.failing_verdicts:
            return
        if check.verdict == "skipped":
            note = _failed_skip(check.reason)
        elif not hasattr(report, "wasxfail"):
            note = (
                f"{failure_note(check)}\n\nThe test caught this failure. To expect it, use xfail."
            )
        elif settings.is_strict:
            note = f"{failure_note(check)}\n\nA strict run does not excuse this by xfail."
        else:
            return
        report.outcome, report.longrepr = "failed", note
        vars(report).pop("wasxfail", None)

    def _catching_errors(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if not variant_id(item):
            yield
            return
        self._run.status.clear()
        try:
            yield
        except QuantgateError as error:
            problem = error
        else:
            return
        finally:
            self._run.status.clear()
        # Out here, so that pytest does not print the error a second time as the context.
        self._end_with(item, problem)

    def _end_with(self, item: pytest.Item, error: QuantgateError) -> None:
        __tracebackhide__ = True
        note, checks = f"INVALID: {error}", self._run.checks(item)
        for check in checks.open:
            note = failure_note(self._stop(checks, check, Problem.of(error)))
        if isinstance(error, Unsupported):
            _skip(item, error.headline)
        pytest.fail(note, pytrace=False)

    def _settle_by_exception(
        self, checks: ChecksOfTest, excinfo: pytest.ExceptionInfo[BaseException]
    ) -> None:
        """Give a verdict to the checks of a test that ended in an exception."""
        ending = self._run.settings.failing_verdicts | {"skipped"}
        is_by_verdict = any(check.verdict in ending for check in checks.judged.values())
        if is_by_verdict or excinfo.errisinstance(InconclusiveWarning):
            for check in checks.open:
                self._stop(checks, check, Problem("input", "the test ended before this check"))
            return
        message = mask(str(excinfo.value)).partition("\n")[0]
        for check in [*checks.judged.values(), *checks.open]:
            cause: Cause = "input"
            text = f"{excinfo.typename}: {message}"
            never_ran = excinfo.errisinstance(pytest.xfail.Exception) and not check.metrics
            if never_ran or excinfo.errisinstance(pytest.skip.Exception):
                if check.kind in checks.judged:
                    continue
                cause, text = "skipped", message or "skipped by the test"
            elif check.metrics and excinfo.errisinstance((AssertionError, pytest.fail.Exception)):
                cause, text = "assertion", f"the test's own assertion failed: {message}"
            self._stop(checks, check, Problem(cause, text))

    def _stop(self, checks: ChecksOfTest, check: Check, problem: Problem) -> Check:
        checks.judged[check.kind] = self._run.runner.worded(check.stopped_by(problem))
        return checks.judged[check.kind]


def _mask_report(report: pytest.TestReport, config: pytest.Config) -> None:
    """Hide the secrets in a traceback, its local variables, and what the test printed."""
    report.sections, report.user_properties = masked([report.sections, report.user_properties])
    if mask(report.longreprtext) != report.longreprtext:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        data["longrepr"] = masked(data["longrepr"])
        copy = config.hook.pytest_report_from_serializable(config=config, data=data)
        report.longrepr = copy.longrepr


def _junit_properties(check: Check) -> list[tuple[str, object]]:
    values = {"verdict": check.verdict, "reason": printable(check.reason), **check.metrics}
    return [(f"{check.kind}.{name}", value) for name, value in values.items() if value is not None]
