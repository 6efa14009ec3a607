"""How often the `math` reward is right, on right and wrong answers in the ways that models write them."""

import json
from pathlib import Path

import typer

from rollouts.rewards.builtin import math
from tests.support.math_answers import EXPRESSIONS, WRAPPINGS


def main(gsm8k: Path) -> None:
    solutions = [json.loads(line)["answer"] for line in gsm8k.read_text().splitlines()]
    finals = [each.rpartition("####")[2].strip() for each in solutions]
    sets = {
        "GSM8K": [
            (whole, final, str(int(final.replace(",", "")) + 1))
            for whole, final in zip(solutions, finals, strict=True)
        ],
        "Expressions": [
            (answer, each, wrong) for answer, other, wrong in EXPRESSIONS for each in (answer, other)
        ],
    }
    print("| Answers | Replies of each kind | Right ones given 1 | Wrong ones given 0 |\n|---|---|---|---|")
    for name, cases in sets.items():
        right, wrong = (
            [
                math(form.format(case[kind]), [], {"answer": case[0]}, "answer")
                for case in cases
                for form in WRAPPINGS.values()
            ]
            for kind in (1, 2)
        )
        print(f"| {name} | {len(right)} | {right.count(1)} | {wrong.count(0)} |")


if __name__ == "__main__":
    typer.run(main)
