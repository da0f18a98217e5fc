"""A user's tests, written against the first release. Do not edit them."""


def test_drift(drift, snapshot):
    assert drift == snapshot


def test_accuracy(accuracy, snapshot):
    assert accuracy == snapshot


def test_throughput(throughput):
    throughput.measure()
