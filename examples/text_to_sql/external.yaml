# A run whose episodes your own agent plays. It waits until one claims them, as project/train.py does with its own run.
# With `coppice up` running:  coppice run --detach examples/text_to_sql/external.yaml
# Then, with the id that this prints:  coppice.Client().run(ID).play(your_agent, concurrency=64)
name: Text to SQL, external
environment:
  dataset: questions.jsonl
  eval_dataset: held_out.jsonl
  provider: {kind: external}
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  steps: 30
  sampling: {max_tokens: 24}
