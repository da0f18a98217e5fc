#!/usr/bin/env bash
# How `project/` got its snapshots, results, history and generation files from release 834e12f.
# They are never written again: later releases must open them as they are.
#
# Usage: PYTHONPATH=CHECKOUT/src bash write.sh CHECKOUT, where CHECKOUT is at 834e12f. It works in
# a copy of `project/`, laid over the inputs and the engine of `../v1/project`.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd) checkout=$(cd "$1" && pwd)
cd "$(mktemp -d)"
cp -r "$here"/../v1/project/{data,site,tiny,gates.py} .
cp -r "$here"/project/{site,served,*.toml} .
export PYTHONPATH="$PWD/site:$PYTHONPATH" PYTHONDONTWRITEBYTECODE=1
gate() { pytest gates.py -q -p no:cacheprovider "$@"; }
# Makes a run that has to be red, with a copy of the history, and reports on it.
red() {
    rm -rf spare && cp -r history spare
    if gate --qg-history=spare --qg-out="red/$1" "${@:2}"; then exit 1; fi
    quantgate report "red/$1" --markdown "red/$1/report.md"
}

python - <<'END'
import numpy, safetensors.numpy
tensors = {f"model.layers.{n}.mlp.down_proj.weight": numpy.eye(4, dtype="f4") + n for n in (0, 1)}
safetensors.numpy.save_file(tensors, "tiny/model.safetensors")
END
cp tiny/* served

gate --snapshot-update -k "drift and bf16" --qg-history=unused
mkdir history
red files --snapshot-update -k "drift and nf4"
gate --snapshot-update --qg-accept-files -k "not throughput" --qg-history=unused
for _ in 1 2 3; do gate -k throughput; done
gate --qg-history=unused --qg-out=results
for shard in 1 2; do gate -k throughput --qg-shard=$shard/2 --qg-out=shards/$shard; done

red worse --qg-quant=nf4 --qg-arg={noise=1.0,scale=1.5,wrong=20,seconds=1.5}
red down --qg-quant=nf4 --qg-arg=crash=true -k "drift or throughput"
red blind --qg-quant=nf4 --qg-arg=blind=true -k drift
red unquantized --qg-quant=nf4 --qg-arg={unlabelled=true,noise=0.0} -k drift
red weak --qg-quant=bf16 --qg-arg=wrong=78 --qg-snapshots=none --snapshot-update --qg-strict -k gsm8k
red unrecorded --qg-snapshots=none -k drift
red serving --qg-config=serving.toml -k throughput --qg-show-outputs

for quant in bf16 nf4; do
    generate() { quantgate generate --quant $quant --out generated/$quant "$@"; }
    generate --task gsm8k --limit 8
    generate --task translation
    generate --task greedy --data data/prompts.txt
    generate --task health_literacy --data data/health.json --name health
done
# The one edit: these rows name the model by its absolute path.
grep -rlF "$PWD" generated | xargs sed -i "s|$PWD|/project|"

# An attribution takes a real model. This one has random weights, and is not kept.
PYTHONPATH="$PYTHONPATH:$checkout/tests" python -c \
    "import pathlib, support.tiny as t; t.write_random_model(pathlib.Path('random'))"
cat > random.toml <<'END'
variants = [{ engine = "transformers", model = "random", quantization = ["bf16", "nf4"] }]
drift = [{ prompts = "data/prompts.txt", max_tokens = 2 }]
budget.nf4.kl = 5.0
END
real=(--config random.toml --snapshots none --out explained)
quantgate run "${real[@]}" -k drift --snapshot-update
quantgate explain "${real[@]}" -k nf4

cp --parents tiny/model.safetensors "$here/project"
find snapshots history results shards red generated explained -type f \
    \( -name '*.json' -o -name '*.md' -o -path 'generated/*' \) -not -name '*.log' \
    -exec cp --parents {} "$here/project" \;

# The programs of its manual.
cd "$checkout"
for page in README.md docs/*.md; do
    programs=$(awk '/^```(console|python)$/ {is_in = 1} is_in {print} /^```$/ {is_in = 0}' "$page")
    if [ "$programs" ]; then echo "$programs" > "$here/docs/$(basename "$page")"; fi
done
