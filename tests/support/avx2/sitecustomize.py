"""On PYTHONPATH, this hides AVX-512 from torch and vLLM, which then load their AVX2 kernels."""

import os

os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2")

import torch

torch.cpu._is_avx512_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
torch.cpu._is_amx_tile_supported = lambda: False
