"""What did quantization cost, and has it got worse since we accepted it?

Runs once for each variant and drift workload of the matrix. `--snapshot-update` records the
reference and accepts each variant's drift from it.
"""


def test_drift(drift, snapshot):
    assert drift == snapshot
