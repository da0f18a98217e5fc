"""The report as GitHub's Markdown, most important first, so that a cut loses the least."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from quantgate.core.results import Check
from quantgate.report.alerts import Alert
from quantgate.report.exhibits import exhibits, text_of
from quantgate.report.figures import printable, quoted, when
from quantgate.report.overview import overview
from quantgate.report.tables import (
    Table,
    accuracy_table,
    matrix_tables,
    serving_table,
    speed_legend,
)
from quantgate.report.terms import Glossary
from quantgate.report.tradeoff import tradeoffs
from quantgate.store.history import Runs

# GitHub's limit on a comment. A job summary may be 1 MiB.
COMMENT_BYTES = 65_536
SUMMARY_BYTES = 1024 * 1024
_CUT = "\n_Cut to fit GitHub's limit: the HTML report has the rest._\n"
_ICONS = {
    "pass": "✅",
    "fail": "❌",
    "invalid": "❌",
    "inconclusive": "⚠️",
    "skipped": "⏭️",
    "measured": "📏",
}
_ALERTS_IN_FULL, _FACTS, _BRIEF = 5, 5, 200
_LONGEST_TEXT, _SNAPSHOTS_LISTED = 1000, 30


def as_markdown(runs: Runs, limit: int = COMMENT_BYTES) -> str:
    """The report on the latest run, in at most `limit` bytes."""
    kept: list[str] = []
    room = limit - len(_CUT.encode())
    for block in _with_terms(_blocks(runs)):
        room -= len(block.encode()) + 1
        if room < 0:
            return "".join(kept) + _CUT
        kept.append(block + "\n")
    return "".join(kept)


def text(raw: str) -> str:
    """`raw`, with nothing left in it that Markdown or GitHub would act on."""
    line = printable(raw if len(raw) <= _LONGEST_TEXT else f"{raw[:_LONGEST_TEXT]}...")
    escaped = re.sub(r"[\\`*_\[\]<>|~&$!#]|^[-+=]|(?<=^\d)[.)](?!\d)", r"\\\g<0>", line)
    # Mentions, references, emoji and links are found after escapes are undone. An empty comment
    # splits them, and shows as nothing.
    return re.sub(r"(?:@|\\#|www(?=\.)|:(?!\d\d\b))(?=[\w/.+-])", r"\g<0><!---->", escaped)


def _blocks(runs: Runs) -> Iterator[str]:
    """The report's parts. Each may be the last: none leaves a fence or a tag open."""
    seen, checks = overview(runs), runs.latest.checks
    yield f"## {_ICONS[seen.verdict]} quantgate: {seen.verdict}\n"
    if runs.base:
        title = f"### Snapshots that have changed since {text(runs.base)}"
        more = len(runs.accepted) - _SNAPSHOTS_LISTED
        rest = [f"And {more} more, in the HTML report."] if more > 0 else []
        yield from _bullets(title, [*runs.accepted[:_SNAPSHOTS_LISTED], *rest] or ["None."])
    against = f", against that of {when(runs.previous.started)}" if runs.previous else ""
    headline = text(" ".join(seen.headline))
    yield f"{headline}\n\nRun of {when(runs.latest.started)}{against}.\n"
    yield from _bullets("", seen.problems)
    # Where many builds are red, most get one line, so that the cut spares them all.
    for number, alert in enumerate(chain(*seen.alerts.values())):
        yield _alert(alert) if alert.is_red and number < _ALERTS_IN_FULL else _in_brief(alert)
    yield from _bullets("### Since the run before", [*seen.changed, *seen.compared])
    ranked = [*tradeoffs(checks, runs.nights)]
    for table in (*matrix_tables(checks), serving_table(checks), accuracy_table(checks)):
        if table.rows:
            yield from table_blocks(table)
        yield from (f"{text(one.advice)}\n" for one in ranked if one.model == table.title)
    yield from (f"{text(legend)}\n" for legend in [speed_legend(checks)] if legend)
    yield from _bullets("### Figures that changed without failing", seen.moved)
    yield from _bullets("### Notes", list(dict.fromkeys(n for c in checks for n in c.notes)))


def _with_terms(blocks: Iterator[str]) -> Iterator[str]:
    """The blocks, and after them the definitions of the terms that they use."""
    shown = [*blocks]
    terms = Glossary().new_terms(" ".join(shown))
    lines = "".join(f"- **{term.name}:** {text(term.definition)}\n" for term in terms)
    yield from [*shown, f"<details><summary>Terms</summary>\n\n{lines}\n</details>\n"]


def _title(alert: Alert) -> str:
    return f"{_ICONS[alert.verdict]} **{text(alert.variant)}**, {alert.verdict}"


def _in_brief(alert: Alert) -> str:
    cut = alert.headline if len(alert.headline) <= _BRIEF else f"{alert.headline[:_BRIEF]}..."
    summary = f"{cut} {alert.since}".strip()
    return f"{_title(alert)}. {text(summary)}\n"


def _alert(alert: Alert) -> str:
    facts = [f"{subjects}: {reason}" for subjects, reason in alert.reasons[:_FACTS]]
    facts += alert.history[:_FACTS]
    facts += [f"Changed when it began: {change}" for change in alert.changed[:_FACTS]]
    facts += [f"Possible cause: {suspect}" for suspect in alert.suspects[:_FACTS]]
    facts += filter(None, [alert.cause])
    lines = [_title(alert), "", *(f"- {text(fact)}" for fact in facts), ""]
    if shown := next((c for c in alert.checks if c.worst_prompts and c.verdict == "fail"), None):
        lines += _fenced("text", _worst_prompt(shown))
    for step in alert.steps:
        lines += [text(step.text), "", *_fenced("sh", [printable(str(step.run))])]
    return "\n".join(lines)


def _worst_prompt(check: Check) -> list[str]:
    one = exhibits(check)[0]
    rows = {"prompt": quoted(one.prompt.prompt[-_BRIEF:])}
    if one.lead or one.own is None:
        lead = text_of(one.lead)[:_BRIEF]
        rows["answer"] = quoted(f"...{lead}" if one.earlier else lead)
    if one.own is not None:
        for label, rest in (("reference", text_of(one.rest)), ("now", one.own)):
            rows[label] = f"goes on {quoted(rest[:_BRIEF])}" if rest else "ends there"
    title = f"Worst prompt, {printable(one.prompt.id)}: {one.figures}"
    return [title, *(f"{label:<10} {said}" for label, said in rows.items())]


def _fenced(language: str, body: Sequence[str]) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", "".join(body)))])
    return [f"{fence}{language}", *body, fence, ""]


def _bullets(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield from [f"{title}\n"] if title else []
        yield from (f"- {text(line)}" for line in lines)
        yield ""


def table_blocks(table: Table) -> Iterator[str]:
    alignments = [":--", *["--:"] * (len(table.heads) - 2), ":--"]
    title = f"### {text(table.title)}\n\n" if table.title else ""
    yield f"{title}{_row([*map(text, table.heads)])}\n{_row(alignments)}"
    for row in table.rows:
        texts = map(text, [row.name, *map(str, row.cells)])
        yield _row([*texts, f"{_ICONS[row.verdict]} {text(row.outcome)}"])
    yield ""


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
