"""The speed check: throughput, latency and memory, against limits, history and other builds."""
