"""Faster 16-bit linear layers on CPUs that emulate 16-bit arithmetic.

The 16-bit kernels sum in fp32 too, so widening both sides and rounding the product back changes
only the order of the sums.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# With fewer rows, widening the weights costs more than it saves.
_LEAST_ROWS = 9


def emulates_16_bits(device: torch.device) -> bool:
    on_x86 = device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")
    return on_x86 and not torch.cpu._is_avx512_bf16_supported()


@contextmanager
def multiplying_in_fp32() -> Iterator[None]:
    plain = torch.nn.functional.linear

    def linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
        if input.numel() < _LEAST_ROWS * input.shape[-1]:
            return plain(input, weight, bias)
        wide_bias = None if bias is None else bias.float()
        return plain(input.float(), weight.float(), wide_bias).to(input.dtype)

    torch.nn.functional.linear = linear
    try:
        yield
    finally:
        torch.nn.functional.linear = plain
