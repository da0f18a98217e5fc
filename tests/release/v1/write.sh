#!/usr/bin/env bash
# How `project/` got its snapshots, results, history and generation files, with release ac342f5
# installed. They are never written again: later releases must open them as they are.
set -euo pipefail
export PYTHONPATH="$PWD/site${PYTHONPATH:+:$PYTHONPATH}" PYTHONDONTWRITEBYTECODE=1
gate() { pytest gates.py -q -p no:cacheprovider "$@"; }

gate --snapshot-update -k "not throughput" --qg-history=unused
for _ in 1 2 3; do gate -k throughput; done
gate --qg-history=unused --qg-out=results
for shard in 1 2; do gate -k throughput --qg-shard=$shard/2 --qg-out=shards/$shard; done
for quant in bf16 nf4; do
    generate() { quantgate generate --quant $quant --out generated/$quant "$@"; }
    generate --task gsm8k --limit 8
    generate --task translation
    generate --task greedy --data data/prompts.txt
    generate --task health_literacy --data data/health.json --name health
done
rm -rf unused quantgate-results .benchmarks results/outputs {results,shards/*,generated/*}/logs
