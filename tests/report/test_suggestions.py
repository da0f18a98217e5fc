"""How a suggested command is made from the command line of the run."""

import shlex

import pytest

from quantgate.core.results import Check
from quantgate.report.commands import Command

NF4, BOTH = ["e-m-nf4"], ["e-m-bf16", "e-m-nf4"]
TEST = "-k 'test_it[e-m-nf4-default]'"


def suggested(line, what, kind="drift", variants=BOTH):
    names = {"engine": "e", "model": "m", "quantization": "nf4", "workload": "default"}
    check = Check(id="t.py::test_it[e-m-nf4-default]", kind=kind, variant="e-m-nf4", **names)
    return str(getattr(Command(shlex.split(line), variants), f"to_{what}")(check))


@pytest.mark.parametrize(
    "options",
    [
        "--qg-shard 2/2",
        "--qg-shard=2/2 --qg-history nights --lf",
        "-knf4",
        "-k 'drift and nf4'",
        "--qg-quick --snapshot-update-new-only --qg-accept-speed",
    ],
)
def test_accepting_drops_what_selects_or_stores_and_keeps_the_rest(options):
    line = f"pytest t.py {options} -x --qg-out there"
    assert suggested(line, "accept") == f"pytest t.py -x --qg-out there --snapshot-update {TEST}"


@pytest.mark.parametrize(
    ("line", "variants", "expected"),
    [
        ("pytest t.py::test_it[e-m-nf4-default]", BOTH, "pytest t.py::test_it --snapshot-update"),
        ("pytest -knf4", BOTH, "pytest --snapshot-update -k test_it"),
        ("pytest --qg-quant nf4", NF4, "pytest --qg-quant nf4 --snapshot-update --qg-quant=bf16"),
        ("quantgate run", NF4, "quantgate run --snapshot-update --quant=bf16 --quant=nf4"),
        (
            "quantgate run --checkpoint mine",
            NF4,
            "quantgate run --checkpoint mine --snapshot-update --quant=bf16",
        ),
        (
            "quantgate run --checkpoint nf4=c",
            NF4,
            "quantgate run --checkpoint nf4=c --snapshot-update --quant=bf16 --quant=nf4",
        ),
    ],
)
def test_recording_takes_in_the_reference(line, variants, expected):
    assert suggested(line, "record", variants=variants) == expected


def test_only_a_timing_is_run_again_or_accepted_with_the_history():
    line = "quantgate run --history h --shard 1/2"
    assert suggested(line, "rerun") == f"quantgate run {TEST}"
    assert suggested(line, "rerun", "speed") == f"quantgate run --history h {TEST}"
    assert suggested(line, "accept", "speed") == f"quantgate run --history h --accept-speed {TEST}"


@pytest.mark.parametrize(
    "line",
    [
        "pytest t.py --trace --qg-quant nf4 -x --qg-shard 1/2 --qg-strict --qg-arg=a=1 -k nf4",
        "quantgate run --quant nf4 -x --shard 1/2 --strict --arg=a=1 --snapshot-update",
    ],
)
def test_explaining_gets_none_of_pytests_options(line):
    expected = "quantgate explain --quant nf4 --arg=a=1 -k 'drift[e-m-nf4-default]'"
    assert suggested(line, "explain") == expected
