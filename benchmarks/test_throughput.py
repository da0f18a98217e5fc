"""What did quantization buy?

Runs once for each variant and throughput workload of the matrix, through pytest-benchmark.
A round that does less work than was asked for fails the test.
"""


def test_throughput(throughput):
    throughput.measure()
