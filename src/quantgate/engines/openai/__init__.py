"""Any OpenAI-compatible server that is already running."""

from dataclasses import fields

from quantgate.engines.openai.settings import Settings, check_servers
from quantgate.engines.registry import EngineSpec, toggle

SPEC = EngineSpec(
    adapter="quantgate.engines.openai.adapter:OpenAiAdapter",
    weights=None,
    streams=True,
    arguments={field.name: field.type for field in fields(Settings)},
    zero_allowed=("retries",),
    server_url=lambda args: Settings(**args).api,
    check=check_servers,
    harmless_changes={"batch": toggle("batch_size", 3, 8)},
)
