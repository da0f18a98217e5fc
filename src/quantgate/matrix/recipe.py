"""How a missing checkpoint is built."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Recipe:
    # GPTQ, AWQ and w4a16. Unset, the group size is the largest of 128, 64 and 32 that fits.
    bits: int = 4
    group_size: int | None = None
    # GPTQ and AWQ: a prompt file or a `datasets` source. Unset, the shipped text.
    calibration: str | None = None
    calibration_config: str | None = None
    calibration_split: str = "train"
    calibration_column: str | None = None
    samples: int = 256
    sample_tokens: int = 1024
    # The interpreter that has llm-compressor, or the converter's dependencies.
    python: str | None = None
    # GGUF: llama.cpp's tools, and more arguments for the quantizer, such as `--imatrix FILE`.
    converter: str = "convert_hf_to_gguf.py"
    quantizer: str = "llama-quantize"
    quantizer_args: tuple[str, ...] = ()
    # Seconds that a build may take.
    timeout: float = 86_400.0

    def __post_init__(self) -> None:
        # msgspec adds the place to a ValueError.
        if not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be from 2 to 8, not {self.bits}")
        for name in ("group_size", "samples", "sample_tokens", "timeout"):
            value = getattr(self, name)
            if value is not None and not 0 < value <= 1e7:
                raise ValueError(f"{name} must be positive, not {value}")
