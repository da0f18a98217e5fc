"""vLLM's offline engine. Its adapter checks the arguments against the installed vLLM's own."""

from quantgate.engines.registry import EngineSpec, toggle

SPEC = EngineSpec(
    adapter="quantgate.engines.vllm.adapter:VllmAdapter",
    extra="vllm",
    harmless_changes={"batch": toggle("max_num_seqs", 13, 8)},
)
