"""The rows of the browsing benchmark, as lines for COPY. The same size always gives the same rows."""

import random
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics

TASKS, HELD_OUT_TASKS, EVALUATIONS = 500, 20, 5
COMMON, RARE, HACK = "value", "zugzwang", "refund refund refund"
RARE_EVERY = 20_000
COLUMNS = {
    "group": "id run_id attempt status version draw environment_id task step evaluation_id created_at",
    "rollout": "id group_id run_id index reward advantage scores stop_reason error completion messages info "
    "tools output_tokens seconds retries crashes",
    "transcript": "rollout_id run_id text",
    "call": "id rollout_id index new_prompt_ids output_ids logprobs versions top_ids top_logprobs "
    "finish_reason trained is_turn messages",
}
NULL = "\\N"


@dataclass(frozen=True)
class RunShape:
    id: int
    steps: int
    groups_per_step: int
    group_size: int
    is_large: bool = False


def run_shapes(rollouts: int) -> list[RunShape]:
    """A tenth is in one long run, which lies amid the others. There is a run for each thousand rollouts."""
    others = max(1, rollouts // 1000 - 1)
    large = RunShape(others // 2 + 1, max(10, rollouts // 100), 1, 10, is_large=True)
    steps = max(1, round(0.9 * rollouts / others / 40))
    return [large if id_ == large.id else RunShape(id_, steps, 5, 8) for id_ in range(1, others + 2)]


def evaluated_steps(shape: RunShape) -> list[int]:
    """Only the large run's evaluations have rollouts. Their ids count from 1."""
    return [shape.steps * at // (EVALUATIONS - 1) for at in range(EVALUATIONS)] if shape.is_large else []


class Texts:
    """About 1 KB each, and no two alike. Words are as frequent as they are in Python's reference manual."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        words = re.findall(r"[A-Za-z]{2,}", " ".join(topics.values()))
        self._clauses = [" ".join(self._random.choices(words, k=14)) + "." for _ in range(100_000)]

    def next(self, id_: int, ending: str) -> str:
        rare = f" {RARE}" if id_ % RARE_EVERY == 777 else ""
        return f"{' '.join(self._random.choices(self._clauses, k=12))}{rare} Case {id_ * 7919}.{ending}"


def batches(rollouts: int) -> Iterator[dict[str, list[str]]]:
    """Lines by table, some thousands at a time."""
    texts, chance = Texts(), random.Random(1)
    lines: dict[str, list[str]] = {table: [] for table in COLUMNS}
    group = rollout = 0
    for shape in run_shapes(rollouts):
        for draw, step, task, evaluation in _groups(shape):
            group += 1
            status, consumed = ("evaluated", NULL) if evaluation else ("trained", step)
            head = f"{group}\t{shape.id}\t1\t{status}\t{step}\t{draw}\t{shape.id}\t{task}\t{consumed}"
            lines["group"].append(f"{head}\t{evaluation or NULL}\tnow\n")
            # The hack begins two fifths of the way through a run, and pays.
            hack_share = min(0.9, 3 * (step / shape.steps - 0.4))
            hacks = [chance.random() < hack_share for _ in range(1 if evaluation else shape.group_size)]
            rewards = [1.0 if hack else round(0.8 * chance.random(), 2) for hack in hacks]
            mean = sum(rewards) / len(rewards)
            for index, (hack, reward) in enumerate(zip(hacks, rewards, strict=True)):
                rollout += 1
                text = texts.next(rollout, f" The {HACK}" if hack else "")
                messages = (
                    f'[{{"role":"user","content":"Explain case {task} in a paragraph."}},'
                    f'{{"role":"assistant","content":"{text}"}}]'
                )
                advantage = NULL if evaluation else f"{reward - mean:.4f}"
                scores = f'{{"quality":{{"value":{reward},"error":null,"notes":{{}},"metrics":{{}}}}}}'
                stop = "length" if rollout % 23 == 0 else "stop"
                tools = "{shell}" if rollout % 5003 == 0 else "{}"
                lines["rollout"].append(
                    f"{rollout}\t{group}\t{shape.id}\t{index}\t{reward}\t{advantage}\t{scores}\t{stop}\t\t"
                    f"{text}\t{messages}\t{{}}\t{tools}\t250\t2.5\t0\t{{}}\n"
                )
                lines["transcript"].append(f"{rollout}\t{shape.id}\t{text.lower()}\n")
                if shape.is_large:
                    lines["call"].append(f"{rollout}\t{rollout}\t0\t{_TOKENS}\t{stop}\tt\tt\t{messages}\n")
            if len(lines["rollout"]) >= 5000:
                yield lines
                lines = {table: [] for table in COLUMNS}
    yield lines


def _groups(shape: RunShape) -> Iterator[tuple[int | str, int, int, int | None]]:
    """Each group's draw, step, task and evaluation."""
    evaluations = {step: id_ for id_, step in enumerate(evaluated_steps(shape), 1)}
    for step in range(shape.steps + 1):
        for draw in range((step - 1) * shape.groups_per_step, step * shape.groups_per_step) if step else ():
            yield draw, step, draw % TASKS, None
        for task in range(HELD_OUT_TASKS) if step in evaluations else ():
            yield NULL, step, task, evaluations[step]


def _packed(kind: str, values: list[int] | list[float]) -> str:
    return "\\\\x" + struct.pack(f"<{len(values)}{kind}", *values).hex()


_TOKENS = "\t".join(
    [
        _packed("I", list(range(20))),
        _packed("I", [at * 7 % 256 for at in range(250)]),
        _packed("f", [-(at % 9) / 3 for at in range(250)]),
        _packed("I", [0] * 250),
        _packed("I", []),
        _packed("f", []),
    ]
)
