# Made-up questions for a SQL tool, which SmolLM2-135M never calls rightly by itself: see docs/warm-start.md.
# With `coppice up` running:  coppice run examples/warm_start/run.yaml
name: SQL tool
environment:
  dataset: questions.jsonl
  eval_dataset: held_out.jsonl
  hidden_columns: [sql, answer]
  prompt: {user: "{{ question }}"}
  files: {shop: {file: ../text_to_sql/project/shop}}
  provider:
    kind: tools
    max_turns: 2
    code: |
      import shop

      def run_sql(query: str) -> str:
          """Queries products(name, category, color, price, stock)."""
          return shop.query(query)
  rewards: [{kind: exact_match, column: answer}]
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  steps: 20
  max_flat_steps: 10
  sampling: {max_tokens: 56}
