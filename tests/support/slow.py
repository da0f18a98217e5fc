"""llama.cpp, slowed by an exact share of each call, for measuring what the speed gates catch."""

import os
import time

from quantgate.engines.llamacpp.adapter import LlamaCppAdapter


class SlowAdapter(LlamaCppAdapter):
    def generate(self, prompts, sampling):
        start = time.perf_counter()
        answers = super().generate(prompts, sampling)
        end = start + (time.perf_counter() - start) * (1 + float(os.environ["SLOWDOWN"]))
        # Busy, as a slower engine would be. After a sleep it would be favoured by the scheduler.
        while time.perf_counter() < end:
            pass
        return answers
