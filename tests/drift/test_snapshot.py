import json

import numpy as np
import pytest
from scipy.special import log_softmax
from support.project import CHECKOUT

from quantgate import Completion, Position
from quantgate.drift.accepted import Accepted
from quantgate.drift.reference import Reference, ReferenceAnswer
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import PackedPositions
from quantgate.store.snapshots import WorkloadFingerprint


def test_one_line_and_260_bytes_a_token_with_a_large_vocabulary(tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(64):
        logprobs = log_softmax(rng.normal(0, 5, 50_000))
        top = tuple((int(i) + 100_000, float(logprobs[i])) for i in np.argsort(-logprobs)[:20])
        rows.append(Position(top[0][0], top[0][1], top))
    tokens = tuple(row.token for row in rows)
    text = ' "न\n' * 64
    completion = Completion(tokens=tokens, finish_reason="length", text=text)
    answer = ReferenceAnswer.of(completion, Logprobs.unpack(PackedPositions.of(rows)))
    pieces = dict.fromkeys(tokens, ' "न\n')
    fingerprint = WorkloadFingerprint(1, "t", {}, {"a": "h"})
    reference = Reference.of(fingerprint, {}, {"a": answer}, pieces)
    path = tmp_path / "bf16.json"
    path.write_text("".join(reference.text()))

    assert path.stat().st_size <= 260 * 64
    assert sum(line.startswith("[") for line in path.read_text().splitlines()) == 64
    assert json.loads(path.read_text())["version"] == 2
    read = Reference.read(path)
    assert (read.hash, read.answers["a"].completion) == (reference.hash, completion)
    for stored, row in zip(read.answers["a"].logprobs.positions(), rows, strict=True):
        assert dict(stored.top) == pytest.approx(dict(row.top), abs=0.00051)


def test_the_shipped_snapshots_belong_together():
    [path] = CHECKOUT.glob("snapshots/**/bf16.json")
    reference = Reference.read(path)
    accepted = Accepted.read(path.with_name("nf4.json"), against=reference)
    assert accepted.reference == reference.hash
    assert path.stat().st_size <= 260 * sum(len(a.logprobs) for a in reference.answers.values())
