# The text-to-SQL agent as an uploaded project: a worker installs its requirements, and runs it in a sandbox.
# With `coppice up` running:  coppice run examples/text_to_sql/run.yaml
# Each rollout starts Python and imports openai-agents, so project/train.py is much quicker on a small machine.
name: Text to SQL, uploaded
environment:
  dataset: questions.jsonl
  eval_dataset: held_out.jsonl
  hidden_columns: [sql, answer]
  files: project
  provider:
    kind: command
    command: [python, agent.py]
    verify: {command: [python, check.py], files: [check.py]}
  max_concurrency: 16
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  steps: 30
  sampling: {max_tokens: 24}
