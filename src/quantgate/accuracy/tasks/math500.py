"""MATH-500: competition problems. Answers compare as mathematics, through math-verify."""

from functools import cached_property

from quantgate.accuracy.tasks.answers import Found, boxes, outcome_of, own_reply, stated_answers
from quantgate.accuracy.tasks.base import Row
from quantgate.accuracy.tasks.equivalence import TIME_LIMIT, Equivalence
from quantgate.accuracy.tasks.questions import Problem, ReasoningTask
from quantgate.data.records import Record, text_of
from quantgate.errors import InputError


class Math500(ReasoningTask):
    kind = "math500"
    home = ("HuggingFaceH4/MATH-500", None, "test")
    columns = ("problem", "answer", "solution")
    instruction = "Work it out step by step, and put the final answer in \\boxed{}."
    default_max_tokens = 2048

    def problem(self, record: Record) -> Problem:
        answer = record.required_text("answer")
        worked = record.fields.get("solution") or f"\\boxed{{{answer}}}"
        return Problem(record.required_text("problem"), answer, str(worked))

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        gold = text_of(row, "gold_answer").strip()
        if not gold:
            raise InputError("'gold_answer' is empty")
        gold = _last_box(gold) or gold
        reply = own_reply(text)
        if boxed := _last_box(reply):
            found, expression = Found(boxed, True), f"\\boxed{{{boxed}}}"
        elif stated := next(filter(None, stated_answers(reply)), None):
            found, expression = Found(stated.rstrip(". "), True), f"The final answer is {stated}"
        elif cut_off or not reply.strip():
            return outcome_of(None, False, cut_off)
        else:
            found, expression = None, reply.strip().rpartition("\n\n")[2][-2000:]
        if found and "".join(found.text.split()) == "".join(gold.split()):
            return outcome_of(found, True, cut_off)
        checked = self._equivalence.check(gold, expression)
        if checked is None:
            note = {"note": f"not shown to be equal within {TIME_LIMIT:g} s"}
            return outcome_of(found or Found(expression, False), False, cut_off) | note
        read, equal = checked
        if not boxed:  # Prose counts as an answer only if it holds some mathematics.
            found = Found(read, found is not None) if read else None
        return outcome_of(found, equal, cut_off)

    def close(self) -> None:
        self._equivalence.close()

    @cached_property
    def _equivalence(self) -> Equivalence:
        return Equivalence()


def _last_box(text: str) -> str | None:
    return next((content for _, content in reversed(list(boxes(text)))), None)
