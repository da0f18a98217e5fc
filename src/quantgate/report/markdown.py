"""The report as GitHub's Markdown, most important first, so that a cut loses the least."""

import re
from collections.abc import Iterator, Sequence

from quantgate.report.figures import nats, printable, quoted
from quantgate.report.overview import Alert, overview, tradeoffs, when
from quantgate.report.tables import Table, accuracy_table, matrix_tables, serving_table
from quantgate.store.history import Runs

# GitHub's limit on a comment. A job summary may be 1 MiB.
COMMENT_BYTES = 65_536
SUMMARY_BYTES = 1024 * 1024
_CUT = "\n_Cut to fit GitHub's limit: the HTML report has the rest._\n"
_ICONS = {"pass": "✅", "fail": "❌", "invalid": "❌", "inconclusive": "⚠️", "skipped": "⏭️"}
_ALERTS_IN_FULL = 10
_LONGEST_TEXT = 1000


def as_markdown(runs: Runs, limit: int = COMMENT_BYTES) -> str:
    kept: list[str] = []
    room = limit - len(_CUT.encode())
    for block in _blocks(runs):
        room -= len(block.encode()) + 1
        if room < 0:
            return "".join(kept) + _CUT
        kept.append(block + "\n")
    return "".join(kept)


def text(raw: str) -> str:
    """`raw`, with nothing left in it that Markdown or GitHub would act on."""
    line = printable(raw if len(raw) <= _LONGEST_TEXT else f"{raw[:_LONGEST_TEXT]}...")
    escaped = re.sub(r"[\\`*_\[\]<>|~&$!#]|^[-+=]|(?<=^\d)[.)]", r"\\\g<0>", line)
    # Mentions, references, emoji and links are found after escapes are undone. An empty comment
    # splits them, and shows as nothing.
    return re.sub(r"(?:@|\\#|www(?=\.)|:)(?=[\w/.+-])", r"\g<0><!---->", escaped)


def _blocks(runs: Runs) -> Iterator[str]:
    """Each may be the last: none leaves a fence or a tag open."""
    seen, checks = overview(runs), runs.latest.checks
    yield f"## {_ICONS[seen.verdict]} quantgate: {seen.verdict}\n"
    against = f", against that of {when(runs.previous.started)}" if runs.previous else ""
    yield f"{seen.headline.capitalize()}. Run of {when(runs.latest.started)}{against}.\n"
    yield from _bullets("", seen.problems)
    for number, alert in enumerate(seen.alerts):
        yield _alert(alert, in_full=number < _ALERTS_IN_FULL)
    yield from _bullets("### Since the run before", seen.changed)
    advice = {found.model: found.advice for found in tradeoffs(checks)}
    for table in (*matrix_tables(checks), serving_table(checks), accuracy_table(checks)):
        if table.rows:
            yield from _table(table)
        if table.title in advice:
            yield f"{text(advice[table.title])}\n"
    yield from _bullets("### Figures that moved, and passed", seen.moved)
    yield from _bullets("### Notes", list(dict.fromkeys(n for c in checks for n in c.notes)))


def _alert(alert: Alert, in_full: bool) -> str:
    check = alert.check
    name = text(f"{check.variant}, {check.subject}")
    lines = [f"{_ICONS[check.verdict]} **{name}**, {check.verdict}: {text(check.reason)}", ""]
    if in_full:
        facts = [f"The run before: {alert.before}"] if alert.before else []
        facts += [f"{alert.suspects_title}: {suspect}" for suspect in alert.suspects[:5]]
        facts += [alert.no_suspects] if alert.no_suspects else []
        lines += [*(f"- {text(fact)}" for fact in facts), ""] if facts else []
    if in_full and check.verdict == "fail" and check.worst_prompts:
        worst = check.worst_prompts[0]
        sides = {"prompt": worst.prompt, "reference": worst.reference_text, "now": worst.text}
        if check.details.get("quick"):
            del sides["now"]
        body = [f"Worst prompt, {printable(worst.id)}: KL {nats(worst.kl)}"]
        body += [f"{label:<10} {quoted(side[:_LONGEST_TEXT])}" for label, side in sides.items()]
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", "".join(body)))])
        lines += [f"{fence}text", *body, fence, ""]
    return "\n".join(lines)


def _bullets(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield from [f"{title}\n"] if title else []
        yield from (f"- {text(line)}" for line in lines)
        yield ""


def _table(table: Table) -> Iterator[str]:
    alignments = [":--", *["--:"] * (len(table.heads) - 2), ":--"]
    yield f"### {text(table.title)}\n\n{_row([*map(text, table.heads)])}\n{_row(alignments)}"
    for *cells, verdict in table.rows:
        yield _row([*map(text, cells), f"{_ICONS[verdict]} {verdict}"])
    yield ""


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
