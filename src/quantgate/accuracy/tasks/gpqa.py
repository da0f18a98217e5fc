"""GPQA-Diamond: graduate science questions with four choices.

Its authors ask that the questions are never published.
"""

import hashlib
from itertools import permutations

from quantgate.accuracy.tasks.answers import final_choice, outcome_of, own_reply
from quantgate.accuracy.tasks.base import Row
from quantgate.accuracy.tasks.questions import Problem, ReasoningTask
from quantgate.data.records import Record, text_of
from quantgate.errors import InputError

_LETTERS = "ABCD"
_CHOICES = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")
_ORDERS = list(permutations(range(4)))


class Gpqa(ReasoningTask):
    kind = "gpqa"
    home = ("Idavidrein/gpqa", "gpqa_diamond", "train")
    columns = ("Question", *_CHOICES)
    instruction = 'Work it out step by step. End with "Answer: " and the letter of your choice.'
    default_max_tokens = 2048
    private = True

    def problem(self, record: Record) -> Problem:
        question = record.required_text("Question")
        choices = [record.required_text(column) for column in _CHOICES]
        # By the question alone, so that no seed, subset or Python version moves a choice.
        order = _ORDERS[int(hashlib.sha256(question.encode()).hexdigest(), 16) % len(_ORDERS)]
        shown = "\n".join(
            f"{letter}) {choices[at]}" for letter, at in zip(_LETTERS, order, strict=True)
        )
        gold = _LETTERS[order.index(0)]
        return Problem(f"{question}\n\n{shown}", gold, f"Answer: {gold}")

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        return judge_choice(text, text_of(row, "gold_answer"), cut_off, _LETTERS)


def judge_choice(text: str, gold: str, cut_off: bool, letters: str) -> Row:
    letter = gold.strip().strip("()").upper()
    if len(letter) != 1 or letter not in letters:
        raise InputError(
            f"'gold_answer' must be a letter from A to {letters[-1]}. A file that holds the "
            "answer's text is from a run whose model never saw the choices: generate it again."
        )
    found = final_choice(own_reply(text), letters)
    return outcome_of(found, bool(found and found.text == letter), cut_off)
