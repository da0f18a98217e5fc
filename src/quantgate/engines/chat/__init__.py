"""Any server's `/chat/completions`, which applies the server's own template and parsers.

# chat

For any server's `/chat/completions`, with the server's own chat template, parsers and sampler. It
takes the arguments of `openai`, apart from `batch_size`, `scoring` and `prefix_cache`. With
`served_model`, the server need not have `/models`.

- `retries` is 6. A `Retry-After` of up to a minute holds back all requests. A request that still
  fails, or a stream that stalls, is cut or is malformed, makes the check `invalid`.
- Tasks whose prompts are conversations run as on other engines. Plain-text prompts and
  log-likelihood tasks need `openai`.
- A timed prompt is sent as one user message. A server that cannot ignore its end token may stop
  early, and the tokens that it did write are counted.
- If the model's template writes today's date, quantgate's copy has a fixed day, so the server's
  prompt differs by those tokens.

vLLM, `llama-server` and Ollama are tested. SGLang is tested only on a scripted server in its
dialect.
"""

from dataclasses import replace

from quantgate.engines import openai

_FOR_COMPLETIONS = ("batch_size", "scoring", "prefix_cache")

SPEC = replace(
    openai.SPEC,
    adapter="quantgate.engines.chat.adapter:ChatAdapter",
    takes_messages=True,
    takes_images=True,
    arguments={k: kind for k, kind in openai.ARGUMENTS.items() if k not in _FOR_COMPLETIONS},
    serving_changes=None,
    harmless_changes={},
)
