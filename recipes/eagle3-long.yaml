launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# The EAGLE-3 head of eagle3.yaml on four times the data: two hours on two CPU cores. docs/recipes.md lists every key.
format: 1
target: HuggingFaceTB/SmolLM2-135M-Instruct

head:
  type: eagle3

data:
  token_budget: 600000  # reply tokens in all
  held_out: 64
  feature_cache_gb: 16  # they take about 10 in float32; computing them again would double the time of training

eval:
  nodes: 32
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
