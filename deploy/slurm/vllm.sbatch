#!/bin/bash
# One vLLM server that joins the gateway for as long as its job runs. See docs/guides/operator/slurm-jobs.md.
#SBATCH --job-name=llama
#SBATCH --gpus=1
#SBATCH --time=24:00:00
# At the limit, the engine gets SIGTERM too, which is too late to drain. This warns five minutes before.
#SBATCH --signal=B:USR1@300
set -euo pipefail

secrets=$HOME/.config/llmflow
# Jobs that share a node need different ports.
port=$((20000 + SLURM_JOB_ID % 10000))
# Not --api-key, which every user of the node could read in the process list.
VLLM_API_KEY=$(<"$secrets/engine.key")
export VLLM_API_KEY

# `exec`, since the warning goes only to this shell's process.
exec llmflow join --gateway https://llm.example --model llama --token-file "$secrets/join.token" --port "$port" -- \
  vllm serve meta-llama/Llama-3.1-8B-Instruct --served-model-name llama --port "$port" \
  --max-num-seqs 128 --scheduling-policy priority --enable-prompt-tokens-details
