# Teaches a small vision-language model to read handwritten digits: see docs/images.md.
# With `coppice up` running:  coppice run examples/digits/run.yaml
# The digits are from E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten Digits" (UCI, CC BY 4.0), as
# scikit-learn ships them, inverted and enlarged. make_data.py writes the two tables, and larger ones if you ask.
name: Handwritten digits
environment:
  dataset: train.jsonl
  eval_dataset: held_out.jsonl
  prompt:
    images: [image]
    user: Which digit is handwritten here? Answer with the digit only.
  rewards:
    - kind: python
      name: digit
      code: |
        import re

        def reward(completion, task):
            return float(re.findall(r"\d", completion) == [task["digit"]])
config:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs: {do_image_splitting: false}
  steps: 28
  groups_per_step: 10
  shuffle: false # The digits take turns in the table, so each step has one of each.
  group_size: 64 # A group shares its image and prompt, so more rollouts cost little.
  max_staleness: 0
  # These two keep the model exploring. A digit that it has stopped trying can never be rewarded.
  sampling: {max_tokens: 3, temperature: 1.5}
  loss: {name: dppo, kl_beta: 0.2}
  optimizer: {learning_rate: 1e-5, warmup_steps: 3, schedule: linear}
  eval: {every: 7}
