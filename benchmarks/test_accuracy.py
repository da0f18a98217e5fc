"""Does the drift matter?

Runs once for each variant and each task that the matrix lists, and pairs the variant's answers
item by item with the reference's. `--snapshot-update` records the scores.
"""

import pytest


@pytest.mark.qg_tasks_optional
def test_accuracy(accuracy, snapshot):
    assert accuracy == snapshot
