launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# An EAGLE-3 head for a small target, sized for two CPU cores. docs/recipes.md lists every key.
# Change any of them on the command line: accelerate launch recipes/eagle3.yaml target=Qwen/Qwen3-0.6B
format: 1
target: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
dtype: auto

head:
  type: eagle3
  draft_vocab_size: 16384
  steps: 3

data:
  sources: []  # your own files or Hub data sets (docs/data.md); with none, the target writes the prompts too
  token_budget: 120000  # reply tokens in all; more gives a better head
  max_new_tokens: 160
  max_length: 1024
  held_out: 32

train:
  epochs: 2
  batch_tokens: 640
  optimizer: muon
  learning_rate: 0.003
  momentum: 0.8
  muon_rows: 96
  loss_tokens: 2560
  validate_every: 1000

eval:
  data: []  # files or benchmarks to measure on; with none, held-out prompts
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
