launch: r'''  # Keep this line first: with the last one, it lets `accelerate launch` run this file.
# A multi-token prediction module. The run chooses its sizes for the target, the data and the machine.
# docs/recipes.md lists every key. Set any on the command line: accelerate launch recipes/mtp.yaml target=Qwen/Qwen3-8B hours=8
format: 1
target: HuggingFaceTB/SmolLM2-135M-Instruct
seed: 0
dtype: auto

head:
  type: mtp
  # If the target ships an MTP module, add head.init=TARGET to fine-tune that, and engines serve the result (docs/mtp.md).

data:
  sources: []  # your own files or Hub data sets (docs/data.md); with none, the target writes the prompts too

train:
  epochs: 2

eval:
  data: []  # files or benchmarks to measure on; with none, held-out prompts
# '''; import drafthead; drafthead.launch(__file__)  # Keep this line last.
