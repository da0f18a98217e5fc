"""lm-eval's tasks give the item scores here that they give on its own `hf` model."""

from importlib import import_module
from importlib.util import find_spec

import pytest
from support import harness, real
from support.data import read_rows
from support.in_process import InProcess

from quantgate import Engine, Variant
from quantgate.cli.main import main

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    harness.write_tasks(folder := tmp_path_factory.mktemp("harness"))
    return folder


@pytest.fixture(scope="module")
def engines(logs, random_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quantgate.engines.loading.Remote", InProcess)
        variant = Variant(engine="transformers", model=str(random_model), quantization="fp32")
        with Engine(variant, logs) as random, real.engine("transformers", logs, "fp32") as trained:
            yield {"random": random, "trained": trained}


@pytest.mark.parametrize(
    ("model", "name", "keys"),
    [
        ("trained", "local_all", {"limit": 4}),
        ("trained", "local_questions", {"limit": 2, "shots": 1, "chat": True}),
        # This one's tokenizer adds BOS.
        ("random", "local_all", {"limit": 6, "max_length": 24}),
        ("random", "local_questions", {"limit": 3, "shots": 2}),
        ("random", "local_choice", {"shots": 2, "chat": True, "fewshot_as_multiturn": False}),
        ("random", "local_word", {"limit": 3, "chat": True, "system": "Be brief."}),
    ],
)
def test_item_scores_are_lm_evals(tasks, engines, model, name, keys):
    engine = engines[model]
    count, gap, different = harness.differences(tasks, engine, engine.variant.model, name, **keys)
    assert (count > 0, different) == (True, [])
    assert gap < 2e-3


def test_tool_calls_run_on_a_real_model(pytester, in_this_process):
    words = [f"--model={real.MODEL}", "--quant=fp32", "--limit=2", "--max-tokens=24", "--out=out"]
    assert main(["generate", "--task=tool_calls", *words]) == 0
    rows = read_rows("out/tool_calls_run0.jsonl")
    assert all(row["output"].strip() and row["gold_calls"] is not None for row in rows)
    assert main(["compare", "out", "out", "--allow-inconclusive"]) == 0


def test_the_extra_has_what_the_common_tasks_import():
    assert import_module("lm_eval.tasks.minerva_math.utils").is_equiv("1/2", "\\frac{1}{2}")
    # Importing IFEval itself would download a tokenizer.
    assert all(map(find_spec, ("langdetect", "immutabledict", "nltk")))
