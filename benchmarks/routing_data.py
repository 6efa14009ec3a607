"""Makes a routing task file from `train.csv` or `test.csv` of BANKING77 (Casanueva et al. 2020, CC BY 4.0)."""

import csv
from pathlib import Path
from typing import Annotated

import typer

INTENT_SETS = [
    {
        "card_arrival": "delivery",
        "exchange_rate": "exchange",
        "request_refund": "refund",
        "change_pin": "pin",
    },
    {
        "cancel_transfer": "transfer",
        "age_limit": "age",
        "lost_or_stolen_phone": "phone",
        "country_support": "country",
    },
    {
        "verify_my_identity": "identity",
        "cash_withdrawal_charge": "fee",
        "card_about_to_expire": "expiry",
        "terminate_account": "close",
    },
]


def main(
    source: Path,
    target: Path,
    intents: Annotated[int, typer.Option(min=1, max=len(INTENT_SETS), help="Which set of four.")] = 1,
) -> None:
    topics = INTENT_SETS[intents - 1]
    with source.open(newline="", encoding="utf-8") as file:
        rows = [(row["text"].strip(), topics.get(row["category"])) for row in csv.DictReader(file)]
    with target.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *(row for row in rows if row[1])])


if __name__ == "__main__":
    typer.run(main)
