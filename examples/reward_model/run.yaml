# Teaches a small model to sound pleased, with a sentiment classifier as its reward model. There is no answer key.
# With `coppice up` running:  coppice run examples/reward_model/run.yaml
# The prompts were written by a language model. The held-out ones are about other things.
name: Cheerful reviews
environment:
  dataset: prompts.csv
  eval_dataset: held_out.csv
  rewards:
    - kind: reward_model
      name: positive
      model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
      revision: 714eb0fa89d2f80546fda750413ed43d93601a13
      class_label: POSITIVE
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  steps: 10
  groups_per_step: 4
  group_size: 8
  sampling: {max_tokens: 12}
  optimizer: {learning_rate: 3e-5}
  eval: {every: 5}
