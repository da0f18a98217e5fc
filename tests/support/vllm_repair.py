"""A worker extension that mends sampling under speculative decoding, in vLLM 0.32 for CPUs.

Its kernel writes each draft's temperature and `top_p` into an integer copy of the output, so the
sampler reads memory that was never set: https://github.com/vllm-project/vllm/issues/55005
"""

from vllm.v1.sample import rejection_sampler


def _expanded(values, ends, count, replace_from=0, replace_to=0):
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)).long())


rejection_sampler.expand_batch_to_tokens = _expanded


class Repair:
    pass
