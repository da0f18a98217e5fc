"""Each vendor's format, detected in the layers that the official vLLM makes for a made-up GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import real
from support.vendor_configs import CONFIGS

from quantgate.config.formats import bits_of
from quantgate.config.quantizations import labelled

pytestmark = pytest.mark.vllm
CARDS = {"A100": 80, "H100": 90, "B200": 100}
# vLLM itself has no kernel for these layers on these cards, and refuses them.
REFUSED = {
    "linear": {"ct-w4a8": [*CARDS], "ct-w4afp8": ["A100", "B200"], "quark-fp8": ["A100"]},
    "experts": {name: [*CARDS] for name in ("ct-w4a8", "ct-w4afp8", "ct-fp8a16")},
}
# The formats that vLLM applies to one kind of layer alone.
DENSE = {"linear": "native-mxfp4", "experts": "torchao"}


@pytest.fixture(scope="module")
def detected():
    with ThreadPoolExecutor() as pool:
        return dict(zip(CARDS, pool.map(real.in_official_vllm, CARDS.values()), strict=True))


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_the_layer_matches_its_label_and_has_its_bits(detected, kind, name):
    for card in CARDS:
        found = detected[card][kind][name]
        if card in REFUSED[kind].get(name, []):
            assert "refused" in found
        elif name.startswith(DENSE[kind]):
            assert (found["label"], found["bits"]) == ("bf16", 16)
        else:
            label = CONFIGS[name][0]
            assert found.get("label") == ("w4a16" if label in ("gptq", "awq") else label), found
            assert labelled(label).matches(found["label"])
            assert 0 <= found["bits"] - bits_of(found["weights"]) <= 0.5


@pytest.mark.parametrize(
    ("name", "runs_as"),
    [
        ("ct-fp8", ["fp8a16", "fp8", "fp8"]),
        ("fp8-block", ["fp8a16", "fp8_block", "fp8_block"]),
        ("modelopt-nvfp4", ["nvfp4a16", "nvfp4a16", "nvfp4"]),
        ("ct-w8a8", ["w8a8"] * 3),
    ],
)
@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_a_fallback_kernel_is_seen(detected, kind, name, runs_as):
    layers = [detected[card][kind][name] for card in CARDS]
    assert [layer["run_as"] for layer in layers] == runs_as
    assert all(("Marlin" in layer["kernel"]) == bool(layer["stored_as"]) for layer in layers)
