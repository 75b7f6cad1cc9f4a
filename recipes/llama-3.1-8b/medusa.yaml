launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# Medusa heads for Llama-3.1-8B-Instruct, on one node of eight 80 GB GPUs. It has not been run: see docs/distributed.md.
#   drafthead run llama-3.1-8b/medusa --plan
#   accelerate launch --config_file scripts/accelerate/one-node.yaml recipes/llama-3.1-8b/medusa.yaml
format: 1
target: meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16
hours: 2

head:
  type: medusa

data:
  sources:  # only their prompts are used
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, messages: messages}
    - {path: mlabonne/open-perfectblend, split: train}

distributed:
  planned_gpus: 8

eval:
  data: [mt_bench, humaneval, gsm8k, alpaca]
  max_new_tokens: 512
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
