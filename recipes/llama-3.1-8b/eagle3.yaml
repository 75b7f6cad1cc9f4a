launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# An EAGLE-3 head for Llama-3.1-8B-Instruct, on one node of eight 80 GB GPUs. It has not been run: see docs/distributed.md.
#   drafthead run llama-3.1-8b/eagle3 --plan
#   accelerate launch --config_file scripts/accelerate/one-node.yaml recipes/llama-3.1-8b/eagle3.yaml
format: 1
target: meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16

head:
  type: eagle3
  # The published shape. The defaults were measured on short runs only, and copying multiplies the head's KV cache.
  copying: false
  middle_tap: 0.5
  mlp_share: 1.0
  draft_vocab_size: 32000
  steps: 7

data:
  sources:  # only their prompts are used
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft, messages: messages}
    - {path: mlabonne/open-perfectblend, split: train}
  token_budget: 200000000
  max_new_tokens: 1024
  max_length: 4096
  held_out: 256
  shard_size: 512
  batch_size: 48
  feature_cache_gb: 0

train:
  epochs: 3
  batch_tokens: 65536
  micro_batch_tokens: 8192
  optimizer: muon
  learning_rate: 0.001
  warmup_steps: 200
  checkpoint_every: 200
  validate_every: 500

distributed:
  planned_gpus: 8

eval:
  data: [mt_bench, humaneval, gsm8k, alpaca]
  limit: 80
  max_new_tokens: 512
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
