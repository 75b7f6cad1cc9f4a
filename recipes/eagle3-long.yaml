launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# The EAGLE-3 head of eagle3.yaml, sized for two hours on two CPU cores. docs/recipes.md lists every key.
format: 1
target: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
dtype: auto

head:
  type: eagle3
  draft_vocab_size: 24576
  steps: 4
  mlp_share: 1.0

data:
  sources: []  # your own files or Hub data sets (docs/data.md); with none, the target writes the prompts too
  token_budget: 600000  # reply tokens in all
  max_new_tokens: 160
  max_length: 1024
  feature_cache_gb: 16  # they take about 10 in float32; computing them again would double the time of training

train:
  epochs: 2
  batch_tokens: 1280
  optimizer: muon
  learning_rate: 0.0025
  momentum: 0.85
  muon_rows: 192
  loss_tokens: 3584
  validate_every: 600

eval:
  data: []  # files or benchmarks to measure on; with none, held-out prompts
  nodes: 32
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
