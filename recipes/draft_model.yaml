launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# A small model, distilled to draft for a larger one, sized for two CPU cores. docs/recipes.md lists every key.
# Change any of them on the command line:
#   accelerate launch recipes/draft_model.yaml target=Qwen/Qwen3-8B head.init=Qwen/Qwen3-0.6B
format: 1
target: HuggingFaceTB/SmolLM2-360M-Instruct
seed: 0
dtype: auto

head:
  type: draft_model
  init: HuggingFaceTB/SmolLM2-135M-Instruct  # it must share the vocabulary of the target
  lora_rank: 16

data:
  sources: []  # your own files or Hub data sets (docs/data.md); with none, the target writes the prompts too
  replies: generate  # or another run, such as runs/other, to train on its replies
  token_budget: 30000  # reply tokens in all
  max_new_tokens: 160
  max_length: 1024

train:
  epochs: 2
  batch_tokens: 1024
  optimizer: adamw
  learning_rate: 0.0005
  warmup_steps: 5

eval:
  data: []  # files or benchmarks to measure on; with none, held-out prompts
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
