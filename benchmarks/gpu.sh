#!/usr/bin/env bash
# Runs the GPU tests and accuracy checks, then times each model with dummy weights: first the engine, then over HTTP.
# It continues after a failure, and ends within 10 minutes. A rerun into the same directory skips the stages that passed.
set -u

if (($# < 1)) || [[ $1 == -* ]]; then
    echo "usage: $0 OUTPUT_DIRECTORY [CONFIG_DIRECTORY[:fp8|:int8|:int4][+DRAFTER] ...]" >&2
    echo "DRAFTER is a draft model's config directory, or mtp for the model's own head." >&2
    echo "PYTHON names the interpreter. MODEL_SECONDS (300) and TEST_SECONDS (600; 0 skips) limit each stage," >&2
    echo "and TOTAL_SECONDS (580) limits all of them. DEVICE=cpu rehearses the timed stages without a GPU." >&2
    exit 2
fi
root=$(realpath "$(dirname "$0")/..")
output_directory=$1
shift
device=${DEVICE:-cuda}
python=${PYTHON:-$root/.venv/bin/python}
model_timeout=${MODEL_SECONDS:-300}
total_timeout=${TOTAL_SECONDS:-580}
deadline=$total_timeout
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
mkdir -p "$output_directory" && scratch=$(mktemp -d) || exit
trap 'rm -r "$scratch"' EXIT
# `timeout` has its own process group, which Ctrl-C does not reach.
trap 'kill $(cat "$scratch"/*.pid) 2>/dev/null; exit 130' INT TERM

# run_stage NAME TIMEOUT ARGUMENTS...: runs Python, keeps its output, and records how it ended.
run_stage() {
    local name=$1 timeout=$2 start=$SECONDS status
    local remaining=$((deadline - SECONDS)) log=$scratch/$name.log
    shift 2
    if ((timeout == 0)) || grep -qsxF -- "$name" "$output_directory/passed.txt"; then
        return 0
    fi
    if ((remaining <= 0)); then
        touch "$scratch/failed"
        echo "$name: not started, for lack of time" | tee -a "$output_directory/summary.txt"
        return
    fi
    echo "=== $name" >"$log"
    timeout --kill-after 10 $((timeout < remaining ? timeout : remaining)) "$python" "$@" >>"$log" 2>&1 &
    echo $! >"$scratch/$name.pid"
    wait $!
    status=$?
    rm "$scratch/$name.pid"
    cat "$log" >>"$output_directory/log.txt"
    ((status == 0)) || { touch "$scratch/failed" && tail -n 30 "$log"; }
    case $status in
        0) status=passed && echo "$name" >>"$output_directory/passed.txt" ;;
        124 | 137) status="timed out, or was killed" ;;
        *) status="failed with status $status" ;;
    esac
    { echo "$name: $status, after $((SECONDS - start)) s"; grep '^|' "$log"; } | tee -a "$output_directory/summary.txt"
}

# parse_model CONFIG_DIRECTORY[:QUANTIZATION][+DRAFTER]: sets config_directory, quantization, drafter, name and settings.
parse_model() {
    config_directory=$1
    quantization=none
    drafter=
    if [[ ! -d $1 && ${1##*:} == *+* ]]; then
        config_directory=${1%+*}
        drafter=${1##*+}
    fi
    if [[ ! -d $config_directory && $config_directory == *:* ]]; then
        quantization=${config_directory##*:}
        config_directory=${config_directory%:*}
    fi
    name=$(basename "$config_directory")-${quantization/none/as-published}
    settings=("model=$(realpath -m "$config_directory")" "quantization=${quantization/none/null}" load_format=dummy "device=$device")
}

run_stage packages 120 -c 'import actors.worker.model_runner, serve_app.app, serve_app.api.routes, benchmarks.compare'
# With no GPU, the tests would pass in Triton's interpreter.
[[ $device == cpu ]] || run_stage bandwidth 120 -c '
import torch, triton, triton.testing
print(torch.__version__, triton.__version__, torch.cuda.get_device_properties(0))
data = torch.ones(2**30, device="cuda")
print(f"| reads {data.nbytes / triton.testing.do_bench(data.sum) / 1e6:,.0f} GB/s |")'
[[ ! -e $scratch/failed ]] || exit 1

# These are not timed, so they run concurrently, and fill Triton's cache for the stages below. Their autotuning results
# are disturbed by each other, so they go to scratch directories.
if [[ $device == cuda ]]; then
    deadline=$((total_timeout / 3)) # leaves time for the timed stages
    HF_ASSETS_CACHE=$scratch/assets run_stage tests "${TEST_SECONDS:-600}" \
        -m pytest -v --tb=short --numprocesses 8 --dist load --continue-on-collection-errors \
        -m "slow or not slow" -k "cuda and not compilation" "$root/tests/worker" &
    for model in "$@"; do
        parse_model "$model"
        HF_ASSETS_CACHE=$scratch/$name-assets run_stage "$name-accuracy" "$model_timeout" \
            -m benchmarks.gpu_accuracy "$config_directory" --quantization "$quantization" &
    done
    wait
    deadline=$total_timeout
fi

for model in "$@"; do
    parse_model "$model"
    options=(--cases decode:1:512 decode:32:512)
    max_model_len=4096
    if [[ $device == cuda ]]; then
        options+=(decode:128:512 decode:256:512 prefill:32:512 prefill:1:1000 prefill:1:32000 --profile)
        max_model_len=32768
    fi
    run_stage "$name" "$model_timeout" -m benchmarks.gpu_engine "${options[@]}" \
        --set "${settings[@]}" "max_model_len=$max_model_len"
    [[ $quantization == fp8 && $device == cuda ]] || continue
    run_stage "$name-kv" "$model_timeout" -m benchmarks.gpu_engine --profile --cases decode:1:8000 full:448:1000 \
        --set "${settings[@]}" max_model_len=32768 kv_cache_dtype=fp8
done

for model in "$@"; do
    parse_model "$model"
    settings+=(max_model_len=4096)
    if [[ ! -f $config_directory/tokenizer.json ]]; then
        tokenizer_directory=$(realpath "$output_directory")/$name-tokenizer
        run_stage "$name-tokenizer" 60 -m benchmarks.dummy_tokenizer "$config_directory" "$tokenizer_directory"
        settings+=("tokenizer=$tokenizer_directory")
    fi
    http=(-m benchmarks.compare --servers headrace --work text --api completions)
    run_stage "$name-http" "$model_timeout" "${http[@]}" --streams 1 --input-tokens 450 --set "${settings[@]}"
    [[ $quantization == fp8 && $device == cuda ]] || continue
    run_stage "$name-http-full" "$model_timeout" "${http[@]}" --streams 448 --refill --requests 1344 \
        --input-tokens 1000 --output-tokens 1000 --set "${settings[@]}" kv_cache_dtype=fp8 max_num_seqs=448
done

for model in "$@"; do
    parse_model "$model"
    [[ $drafter ]] || continue
    speculative_config='{"method": "mtp"}'
    [[ $drafter == mtp ]] || speculative_config="{\"model\": \"$(realpath -m "$drafter")\"}"
    options=(--cases draft:1:512)
    [[ $device == cpu ]] || options+=(draft:8:512 --profile)
    run_stage "$name-$(basename "$drafter")-drafts" "$model_timeout" -m benchmarks.gpu_engine "${options[@]}" \
        --set "${settings[@]}" max_model_len=4096 "speculative_config=$speculative_config"
done
[[ ! -e $scratch/failed ]]
