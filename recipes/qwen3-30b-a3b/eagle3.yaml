launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# An EAGLE-3 head for Qwen3-30B-A3B, on one node of eight 80 GB GPUs. It has not been run: see docs/vllm-training.md.
#   drafthead run qwen3-30b-a3b/eagle3 --plan
#   accelerate launch --config_file scripts/accelerate/one-node.yaml recipes/qwen3-30b-a3b/eagle3.yaml
format: 1
target: Qwen/Qwen3-30B-A3B
dtype: bfloat16
hours: 8

head:
  type: eagle3

data:
  engine: vllm  # from your own installation: on PATH, or as data.engine_path=DIR on the command line
  features: endpoint
  sources:  # only their prompts are used
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, messages: messages}
    - {path: mlabonne/open-perfectblend, split: train}
  template_args: {enable_thinking: false}  # as the target will be served

distributed:
  planned_gpus: 8

eval:
  data: [mt_bench, humaneval, gsm8k, alpaca]
  max_new_tokens: 512
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
