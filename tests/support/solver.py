"""A scripted engine that answers in words, for the tasks' logic. It adds the sum in a prompt."""

import os
import random
import re
import signal
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from quantgate import Completion
from support.scripted import Scripted


class Solver(Scripted):
    """Arguments: `wrong` (first terms that it fails on), `luck` (its share of random slips),
    `thinking` (text before each answer), `replies` (by a word of the prompt),
    `reply` (one fixed text), `echo` (it repeats the prompt) and `chunk` (its batch size)."""

    def __init__(self, launch):
        super().__init__(launch)
        self.tokenizer = Tokenizer.from_file(str(Path(launch.tokenizer, "tokenizer.json")))
        self.calls = 0

    def describe(self):
        return replace(super().describe(), batch_size=self.args.get("chunk", 500))

    def generate(self, prompts, sampling):
        if sampling.logprobs or sampling.ignore_eos:  # Drift and throughput.
            return super().generate(prompts, sampling)
        self.calls += 1
        if str(self.calls) == os.environ.get("SOLVER_KILLS_PARENT_AT"):
            os.kill(os.getppid(), signal.SIGKILL)
        self._journal(f"asked {len(prompts)} {sampling.seed}")
        return [self._answer(self.tokenizer.decode(prompt), sampling) for prompt in prompts]

    def _answer(self, prompt, sampling):
        text = self.args.get("reply", prompt.removesuffix("[assistant]").rpartition("\n")[2])
        text = prompt[6:] if self.args.get("echo") else text
        if sums := re.findall(r"(\d+)\+(\d+)", prompt):
            first, second = map(int, sums[-1])
            draw = random.Random(f"{self.launch.variant.id}{first}{sampling.seed}").random()
            slips = first in self.args.get("wrong", ()) or draw < self.args.get("luck", 0)
            text = self.args.get("reply", f"#### {first + second + slips}")
        replies = self.args.get("replies", {})
        text = self.args.get("thinking", "") + next(
            (replies[k] for k in replies if k in prompt), text
        )
        tokens = (*self.tokenizer.encode(text, add_special_tokens=False).ids, 2)
        return Completion(tokens=tokens[: sampling.max_tokens], finish_reason="stop")
