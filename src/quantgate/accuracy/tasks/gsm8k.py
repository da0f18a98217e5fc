"""GSM8K: school arithmetic in words. Answers compare as numbers."""

import re

from quantgate.accuracy.tasks.answers import outcome_of, own_reply
from quantgate.accuracy.tasks.base import Row
from quantgate.accuracy.tasks.numbers import final_number, numbers_in, same_number
from quantgate.accuracy.tasks.questions import Problem, ReasoningTask
from quantgate.data.records import Record, located, text_of
from quantgate.errors import InputError

_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


class Gsm8k(ReasoningTask):
    kind = "gsm8k"
    home = ("openai/gsm8k", "main", "test")
    shots_split = "train"
    columns = ("question", "answer")
    instruction = 'Work it out step by step. End with "#### " and the number alone.'

    def problem(self, record: Record) -> Problem:
        answer = record.required_text("answer")
        with located(record.place):
            gold_number(answer)
        return Problem(record.required_text("question"), answer, _CALCULATOR_NOTE.sub("", answer))

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        return judge_number(text, text_of(row, "gold_answer"), cut_off)


def judge_number(text: str, gold: str, cut_off: bool) -> Row:
    expected, found = gold_number(gold), final_number(own_reply(text))
    return outcome_of(found, bool(found and same_number(found.text, expected)), cut_off)


def gold_number(answer: str) -> str:
    numbers = numbers_in(answer.rpartition("####")[2])
    if len(numbers) != 1:
        raise InputError(
            f"the gold answer {answer[-60:]!r} must be one number, or end in '#### NUMBER'"
        )
    return numbers[0]
