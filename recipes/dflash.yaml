launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# A DFlash block head with DSpark's Markov head. The run chooses its sizes for the target, the data and the machine.
# docs/recipes.md lists every key. Set any on the command line: accelerate launch recipes/dflash.yaml target=Qwen/Qwen3-8B hours=8
format: 1
target: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
dtype: auto

head:
  type: dflash

data:
  sources: []  # your own files or Hub data sets (docs/data.md); with none, the target writes the prompts too

train:
  epochs: 2

eval:
  data: []  # files or benchmarks to measure on; with none, held-out prompts
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
