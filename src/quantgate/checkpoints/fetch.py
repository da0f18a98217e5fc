"""Finds a model's tokenizer, config and weights on disk, downloading them from the Hub."""

from pathlib import Path

from quantgate.checkpoints.declared import LORA_CONFIG, LORA_WEIGHTS, declared_format, read_config
from quantgate.checkpoints.gguf import is_gguf, pick_gguf, read_gguf, type_in_name
from quantgate.checkpoints.hub import download
from quantgate.config.variant import Variant
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError
from quantgate.process.child import rare_collections
from quantgate.progress import Progress, silent, ticking

_SMALL_FILES = [
    "*.json",
    "*.txt",
    "*.model",
    "*.model.v*",
    "*.jinja",
    "*.tiktoken",
    "*.py",
    "*.yaml",
]
# Mistral's own layout. Most of its repositories repeat the weights in transformers' too.
_CONSOLIDATED = "consolidated*.safetensors"


def load_tokenizer(variant: Variant, progress: Progress) -> Tokenizer:
    """Load a variant's tokenizer and chat template, downloading them if need be."""
    source = variant.tokenizer or variant.model
    revision = None if variant.tokenizer else variant.revision
    if is_gguf(Path(source)):
        raise InputError(
            f"{source} is a GGUF file: give it as `checkpoint` of the model that it was made "
            "from, or set `tokenizer` to that model"
        )
    folder = _fetch(source, revision, _SMALL_FILES, progress)
    with ticking(progress, f"{variant.id}: loading the tokenizer"), rare_collections():
        return Tokenizer(folder, variant.trust_remote_code, variant.chat_template_kwargs)


def fetch_weights(source: str, revision: str | None, progress: Progress) -> Path:
    """The local folder with a model's config and weights, downloaded if `source` is a Hub id."""
    for patterns in ([*_SMALL_FILES, "*.safetensors"], ["pytorch_model*.bin"], [_CONSOLIDATED]):
        folder = _fetch(source, revision, patterns, progress)
        if weight_files(folder):
            break
    if not read_config(folder) or not weight_files(folder):
        raise InputError(f"{source} is not a model: it needs config.json and .safetensors weights")
    return folder


def fetch_lora(source: str, progress: Progress) -> Path:
    """The local folder of a LoRA adapter in PEFT's format."""
    folder = _fetch(source, None, [LORA_CONFIG, LORA_WEIGHTS], progress)
    if not all((folder / name).is_file() for name in (LORA_CONFIG, LORA_WEIGHTS)):
        raise InputError(f"{source} is not an adapter: it needs {LORA_CONFIG} and {LORA_WEIGHTS}")
    return folder


def is_downloaded(source: str, revision: str | None) -> bool:
    """Whether a model's weights are on this machine already."""
    if Path(source).is_absolute():
        return bool(weight_files(Path(source)))
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(source, "config.json", revision=revision)
    return isinstance(config, str) and bool(weight_files(Path(config).parent))


def detect_label(source: str, revision: str | None) -> str:
    """Detect a checkpoint's quantization label. From the Hub, only its configs are fetched."""
    if is_gguf(Path(source)):
        stated = None if Path(source).is_absolute() else type_in_name(source)
        return stated or read_gguf(fetch_gguf(source, revision, "", silent) or Path()).quantization
    folder = fetch_configs(source, revision)
    if not read_config(folder):
        raise InputError(
            f"{source} has no config.json. A checkpoint is a model's folder, or one .gguf file."
        )
    return declared_format(folder).label


def fetch_configs(source: str, revision: str | None) -> Path:
    """The local folder with the configs of a model and of its processor."""
    return _fetch(source, revision, ["*config.json", "params.json"], silent)


def fetch_description(source: str) -> Path:
    """The local folder with a checkpoint's model card and config."""
    return _fetch(source, None, ["README.md", "config.json"], silent)


def fetch_gguf(source: str, revision: str | None, kind: str, progress: Progress) -> Path | None:
    """Find or download a GGUF file: `source` itself, or the one of type `kind` in `source`."""
    if is_gguf(Path(source)):
        if Path(source).is_absolute():
            return Path(source)
        owner, repository, name = source.split("/", 2)
        pattern = name.replace("-00001-of-", "-*-of-")
        file = _fetch(f"{owner}/{repository}", revision, [pattern], progress) / name
        if not file.is_file():
            raise InputError(f"{owner}/{repository} has no file {name}")
        return file
    patterns = [f"*{spelling}*.gguf" for spelling in (kind.upper(), kind.lower())]
    return pick_gguf(_fetch(source, revision, ["config.json", *patterns], progress), kind)


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _fetch(source: str, revision: str | None, patterns: list[str], progress: Progress) -> Path:
    if Path(source).is_absolute():
        if revision:
            raise InputError(f"{source} is a folder, so it has no revision {revision!r}")
        return Path(source)
    # Subfolders repeat the weights for other runtimes.
    others = ["*/*"] if patterns == [_CONSOLIDATED] else ["*/*", "consolidated*"]
    ignored = None if patterns[-1].endswith(".gguf") else others
    return download(source, revision, patterns, ignored, progress)
