import re

import pytest
from support.project import CHECKOUT

from quantgate import InputError
from quantgate.config.matrix import load_matrix
from quantgate.config.selection import Selection
from quantgate.engines.registry import check_engines


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **selection):
        (tmp_path / "m.toml").write_bytes(text.encode(encoding))
        return load_matrix(tmp_path / "m.toml", Selection(**selection))

    return load


def entry(quantization='"bf16"', more="", model='"org/m"'):
    return f"[[variants]]\nmodel = {model}\nquantization = {quantization}\n{more}\n"


def test_an_entry_is_a_product_with_each_reference_first(load):
    matrix = load(entry('["BNB_NF4", "bf16"]', 'engine = ["vllm", "transformers"]'))
    assert list(matrix.variants) == [
        "vllm-m-bf16",
        "vllm-m-nf4",
        "transformers-m-bf16",
        "transformers-m-nf4",
    ]
    assert str(matrix.variants["vllm-m-nf4"].folder) == "vllm/org--m"
    assert not matrix.variants["vllm-m-nf4"].trust_remote_code


def test_a_file_saved_on_windows(load):
    assert load(entry().replace("\n", "\r\n"), "utf-8-sig") == load(entry())
    with pytest.raises(InputError, match=r"UTF-16.*Save it as UTF-8"):
        load(entry(), "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            entry(more='revison = "x"'),
            "unknown key 'revison' in variants #1. Did you mean 'revision'?",
        ),
        (entry() + "[drift]\nmax_token = 3", "'max_token' in drift #1. Did you mean 'max_tokens'?"),
        (entry() + "[budget.nf4]\nkll = 3", "'kll' in budget.nf4. Did you mean 'kl'?"),
        (entry() + "[budget.nf5]\nkl = 3", "unknown quantization 'nf5'"),
        (entry() + "[budget.nf4]\nkl = nan", "Expected `float` >= 0"),
        (entry() + "[budget.nf4]\naccuracy_drop = 2", "a [budget] table, accuracy_drop: Exp"),
        (entry() + entry("4"), "variants #2, quantization: Expected `str | array`, got `int`"),
        (entry("[]"), "length >= 1"),
        (entry(more='name = "../up"'), "name: use up to 64 letters"),
        (entry() + entry(model='"other/m"'), "two builds are both transformers-m-bf16"),
        (entry('["nf4", "awq"]', 'checkpoint = "a/b"'), "give it its own entry"),
        (entry(model='"./gone"'), "model './gone' is not a Hub id, and there is nothing at"),
        (entry() + "[[drift]]\n[[drift]]", "two drift workloads are named 'default'"),
        (entry() + "[throughput]\nprompts = 'p'\ninput_len = 4", "input_len is for synthetic"),
        ("", "it lists no [[variants]]"),
        ("[[variants]\n", "is not valid TOML"),
    ],
)
def test_mistakes_name_the_file_and_the_place(load, text, message):
    with pytest.raises(InputError, match=rf"m\.toml.*{re.escape(message)}"):
        load(text)


def test_budgets_layer_from_default_to_table_to_entry(load):
    text = entry('["nf4", "int8"]') + entry('"nf4"', 'name = "x"\nbudget = {kl = 0.1}')
    variants = load(text + "[budget.nf4]\nkl = 0.2\ntop1_agreement = 0.7").variants.values()
    found = [(v.budget.kl, v.budget.top1_agreement) for v in variants]
    assert found == [(0.2, 0.7), (0.15, 0), (0.1, 0.7)]


def test_a_named_bf16_is_judged_against_the_plain_one(load):
    variants = load(entry(more='name = "kv8"') + entry()).variants.values()
    assert [(v.build, v.is_reference) for v in variants] == [("bf16", True), ("bf16+kv8", False)]


def test_named_sets_each_have_their_own_reference(load):
    text = entry('["nf4", "bf16"]', 'name = "old"') + entry('["nf4", "bf16"]', 'name = "new"')
    variants = load(text, quantizations=["nf4"]).variants.values()
    assert [v.reference for v in variants] == ["bf16+old", "bf16+new"]


def test_options_select_what_is_listed_and_derive_the_rest(load):
    text = entry('"w8a8"', 'checkpoint = "org/q"\nrevision = "r"\nargs = {threads = 1}')
    listed, derived = load(text, quantizations=["w8a8", "fp16"]).variants.values()
    assert (listed.checkpoint, derived.checkpoint) == ("org/q", None)
    assert (derived.revision, derived.args, derived.budget.kl) == ("r", {"threads": 1}, 0.005)
    [other] = load(text, models=["org/n"], engines=["vllm"]).variants.values()
    assert (other.id, other.checkpoint, other.revision, other.args) == (
        "vllm-n-w8a8",
        None,
        None,
        {},
    )


def test_trust_does_not_pass_to_another_model(load):
    [other] = load(entry(more="trust_remote_code = true"), models=["org/n"]).variants.values()
    assert not other.trust_remote_code


def test_a_folder_is_keyed_by_its_name_alone(load, tmp_path):
    (tmp_path / "models" / "my model").mkdir(parents=True)
    [variant] = load(entry(model='"models/my model/"')).variants.values()
    assert variant.model == str(tmp_path / "models" / "my model")
    assert str(variant.folder) == "transformers/my_model"


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("fixtures/**/*.toml")), ids=lambda p: p.name)
def test_every_shipped_matrix_loads(path):
    variants = load_matrix(path, Selection()).variants.values()
    assert next(iter(variants)).is_reference
    check_engines(load_matrix(path, Selection()))


def test_checkpoints_that_their_labels_tell_apart_keep_their_own_names():
    selection = Selection(models=["org/m"], unlabelled={"/a/final": "w4a16", "/b/final": "fp8"})
    builds = [variant.build for variant in load_matrix(None, selection).variants.values()]
    assert builds == ["w4a16+final", "fp8+final"]
