launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# A small model, distilled to draft for a larger one. docs/recipes.md lists every key. Set any on the command line:
#   accelerate launch recipes/draft_model.yaml target=Qwen/Qwen3-8B head.init=Qwen/Qwen3-0.6B
format: 1
target: HuggingFaceTB/SmolLM2-360M-Instruct
seed: 0
dtype: auto

head:
  type: draft_model
  init: HuggingFaceTB/SmolLM2-135M-Instruct  # it must share the vocabulary of the target

data:
  sources: []  # your own files or Hub data sets (docs/data.md); with none, the target writes the prompts too

eval:
  data: []  # files or benchmarks to measure on; with none, held-out prompts
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
