launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# An EAGLE-3 head for Llama-3.3-70B-Instruct, on four nodes of eight 80 GB GPUs. It has not been run: see docs/vllm-training.md.
#   drafthead run llama-3.3-70b/eagle3 --plan
#   sbatch --nodes 4 scripts/slurm.sh recipes/llama-3.3-70b/eagle3.yaml
format: 1
target: meta-llama/Llama-3.3-70B-Instruct
dtype: bfloat16
hours: 24

head:
  type: eagle3

data:
  engine: vllm  # from your own installation: on PATH, or as data.engine_path=DIR on the command line
  features: endpoint
  sources:  # only their prompts are used
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, messages: messages}
    - {path: mlabonne/open-perfectblend, split: train}

distributed:
  zero_stage: 2
  planned_gpus: 32

eval:
  data: [mt_bench, humaneval, gsm8k, alpaca]
  max_new_tokens: 512
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
