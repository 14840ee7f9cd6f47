#!/usr/bin/env bash
# Everything that needs a real GPU, in at most five minutes: the doctor, the tests, the example and
# the benchmarks. It runs from the checkout, offline, installs nothing, and leaves out what lacks a
# package. It first builds the C++ extension there if need be, and ends with a report in Markdown.
#
#     [PYTHON=python] [BACKENDS=chainer,pytorch] scripts/check_gpu.sh [FOLDER_FOR_LOGS]
set -uo pipefail

logs=${1:-$(mktemp -d)}
mkdir -p "$logs" && logs=$(cd "$logs" && pwd) || exit
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python}
steps=() left_out=() tables=()

# Usage: has WHAT MODULE... If a module is not installed, WHAT is listed as left out.
has() {
    local missing
    missing=$("$python" -c 'import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)), sep=", ")' "${@:2}")
    [ -z "$missing" ] || { left_out+=("$1, for want of $missing"); return 1; }
}

# Usage: start NAME DEADLINE COMMAND... It runs in the background, until DEADLINE seconds into the
# five minutes. A failed step does not stop the others, so one run shows every fault.
start() {
    local name=$1 limit=$(($2 - SECONDS)) began=$SECONDS
    steps+=("$name")
    echo "Starting $name" >&2
    {
        timeout --kill-after 3 $((limit > 1 ? limit : 1)) "${@:3}" >"$logs/$name.log" 2>&1 </dev/null
        case $? in 0) verdict=passed ;; 124 | 137) verdict='OUT OF TIME' ;; *) verdict=FAILED ;; esac
        echo "$verdict | $((SECONDS - began))" >"$logs/$name.verdict"
    } &
}

# A benchmark has the card to itself.
benchmark() {
    wait
    start "$1" 290 "$python" "${@:2}"
    tables+=("$1")
}

# `--devices auto` would pass on the CPU, so the driver is asked.
cards=$("$python" -c 'from xbackend._native.cuda import driver
for card in driver.probe().cards: print(card.name)') || exit
if [ -z "$cards" ]; then
    echo "NVIDIA's driver shows no GPU. Run \`$python -m xbackend doctor\`." >&2
    exit 1
fi

backends=()
for backend in $(tr , ' ' <<<"${BACKENDS:-chainer,pytorch}"); do
    case $backend in
    chainer) has Chainer chainer cupy && backends+=(chainer) ;;
    pytorch) has PyTorch torch && backends+=(pytorch) ;;
    *) echo "BACKENDS has '$backend'. Use chainer, pytorch or both." >&2 && exit 1 ;;
    esac
done
if [ ${#backends[@]} = 0 ]; then
    printf 'No backend can run: %s\n' "${left_out[@]}" >&2
    exit 1
fi

load='import xbackend._native._extension'
if ! "$python" -c "$load" 2>/dev/null; then
    # The extension is optional, so setup.py succeeds even if it does not compile.
    start build 300 sh -c '"$0" setup.py build_ext --inplace && "$0" -c "$1"' "$python" "$load"
    wait
    SECONDS=0
fi

# Other files are not collected, since they may import what is missing. The doctor has its own step.
tests=()
for file in $(grep -rlE --include='test_*.py' 'mark\.gpu' tests | sort); do
    needs=$(grep -oE '^(import|from) (hypothesis|psutil|soundfile)' "$file" | cut -d' ' -f2 | sort -u)
    [[ $file != */test_doctor.py ]] && has "$file" $needs && tests+=("$file")
done
has "The tests" pytest || tests=()
workers=$("$python" -c 'import os, xdist; print(f"-n{min(4, os.cpu_count())}")' 2>/dev/null)

for backend in "${backends[@]}"; do
    start "doctor-$backend" 200 "$python" -m xbackend doctor --backend "$backend"
    if has "The example on $backend" jiwer kaldi_native_fbank matplotlib soundfile tqdm; then
        start "example-$backend" 200 "$python" examples/asr/train.py --backend "$backend" \
            --ngpu "$(wc -l <<<"$cards")" --epochs 6 --out "$(mktemp -d "$logs/$backend.XXXX")"
    fi
done
if [ ${#tests[@]} != 0 ]; then
    start tests 200 "$python" -m pytest -q -ra --gpu -m gpu $workers "${tests[@]}" \
        --backends "$(tr ' ' , <<<"${backends[*]}")"
fi

[[ ${backends[*]} != *pytorch* ]] || benchmark ctc benchmarks/gpu_ctc.py
[[ ${backends[*]} != *pytorch* ]] || benchmark transducer benchmarks/transducer.py --only gpu
for backend in "${backends[@]}"; do
    benchmark "step-$backend" benchmarks/updater.py --backend "$backend" --devices cuda:0 \
        --rounds 40 --memory-steps 0
done
wait

passed() { grep -q ^passed "$logs/$1.verdict"; }

describe_machine() {
    "$python" -c 'import collections, importlib.metadata, platform, re
from xbackend._native.cuda import driver
found = driver.probe()
cards = collections.Counter(card.name for card in found.cards)
wanted = re.compile("torch|chainer|cupy(-cuda.*)?|cuda-bindings")
installed = reversed(list(importlib.metadata.distributions()))  # The first on the path counts.
packages = {(each.name or "").replace("_", "-"): each for each in installed}
print(
    *(f"{count} x {name}" for name, count in cards.items()),
    "a driver for CUDA {}.{}".format(*found.version),
    f"Python {platform.python_version()}",
    *(f"{name} {packages[name].version}" for name in sorted(filter(wanted.fullmatch, packages))),
    sep=", ",
)'
}

status=0
{
    commit=$(git describe --always --dirty 2>/dev/null)
    printf '%s. xbackend%s, in %s s.\n\n' "$(describe_machine)" "${commit:+ at $commit}" "$SECONDS"
    printf '| Step | Result | Seconds |\n|---|---|--:|\n'
    for name in "${steps[@]}"; do
        echo "| $name | $(cat "$logs/$name.verdict") |"
        passed "$name" || status=1
    done
    [ ${#tests[@]} = 0 ] || printf '\nTests: %s\n' "$(tail -n 1 "$logs/tests.log")"
    [ ${#left_out[@]} = 0 ] || { printf '\nLeft out:\n\n' && printf -- '- %s\n' "${left_out[@]}"; }
    for name in "${tables[@]}"; do
        ! passed "$name" || printf '\n%s\n' "$(cat "$logs/$name.log")"
    done
    for name in "${steps[@]}"; do
        passed "$name" && continue
        printf '\nThe end of %s.log:\n\n```\n%s\n```\n' "$name" "$(tail -n 12 "$logs/$name.log")"
    done
} >"$logs/report.md"
cat "$logs/report.md"
printf '\nThis report and the logs are in %s\n' "$logs"
exit "$status"
