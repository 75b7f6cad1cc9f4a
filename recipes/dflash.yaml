launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# A DFlash parallel head for a small target, sized for two CPU cores. docs/recipes.md lists every key.
# Change any of them on the command line: accelerate launch recipes/dflash.yaml target=Qwen/Qwen3-0.6B
format: 1
target: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
dtype: auto

head:
  type: dflash
  draft_vocab_size: 8192
  steps: 4  # drafts per block
  num_layers: 2
  markov_rank: 0  # above 0, it adds DSpark's Markov head

data:
  sources: []  # your own files or Hub data sets (docs/data.md); with none, the target writes the prompts too
  replies: generate  # or another run, such as runs/eagle3, to train on its replies
  token_budget: 300000  # reply tokens in all
  max_new_tokens: 160
  max_length: 1024

train:
  epochs: 2
  batch_tokens: 1024
  optimizer: muon
  learning_rate: 0.003

eval:
  data: []  # files or benchmarks to measure on; with none, held-out prompts
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
