launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# Medusa heads. The run chooses its sizes for the target, the data and the machine.
# docs/recipes.md lists every key. Set any on the command line: accelerate launch recipes/medusa.yaml target=Qwen/Qwen3-8B hours=8
format: 1
target: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
dtype: auto

head:
  type: medusa

data:
  sources: []  # your own files or Hub data sets (docs/data.md); with none, the target writes the prompts too

eval:
  data: []  # files or benchmarks to measure on; with none, held-out prompts
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
