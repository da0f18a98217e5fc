"""Any server's `/chat/completions`, which applies the server's own template and parsers."""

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
