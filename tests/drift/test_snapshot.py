import json

import numpy as np
import pytest
from quantgate.drift.accepted import Accepted
from scipy.special import log_softmax
from support.project import CHECKOUT

from quantgate import Completion, Position
from quantgate.drift.snapshot import Reference
from quantgate.store.snapshots import Fingerprint


def test_one_line_and_260_bytes_a_token_with_a_large_vocabulary(tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(64):
        logprobs = log_softmax(rng.normal(0, 5, 50_000))
        top = tuple((int(i) + 100_000, float(logprobs[i])) for i in np.argsort(-logprobs)[:20])
        rows.append(Position(top[0][0], top[0][1], top))
    tokens = tuple(row.token for row in rows)
    text = ' "न\n' * 64
    answer = Completion(tokens=tokens, finish_reason="length", text=text, logprobs=tuple(rows))
    reference = Reference.of(
        Fingerprint(1, "t", {}, {"a": "h"}), {}, {"a": answer}, lambda _: ' "न\n'
    )
    path = tmp_path / "bf16.json"
    path.write_text(reference.text())

    assert path.stat().st_size <= 260 * 64
    assert sum(line.startswith("[") for line in reference.text().splitlines()) == 64
    assert json.loads(path.read_text())["version"] == 1
    assert Reference.read(path) == reference
    for stored, row in zip(reference.prompts[0].completion().logprobs, rows, strict=True):
        assert dict(stored.top) == pytest.approx(dict(row.top), abs=0.00051)


def test_the_shipped_snapshots_belong_together():
    [path] = CHECKOUT.glob("snapshots/**/bf16.json")
    reference, accepted = Reference.read(path), Accepted.read(path.with_name("nf4.json"))
    assert accepted.reference == reference.hash
    assert accepted.covers(reference)
    assert path.stat().st_size <= 260 * sum(len(answer.tokens) for answer in reference.prompts)
