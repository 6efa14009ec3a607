# /// script
# dependencies = ["numpy", "pillow", "scikit-learn"]
# ///
"""Writes this example's two tables, with as many images as you like: `uv run make_data.py --train 1000 --held-out 500`.

The digits are those that scikit-learn ships: E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten Digits",
UCI Machine Learning Repository, under CC BY 4.0. Here they are inverted and enlarged from 8 to 64 pixels a side.
"""

import argparse
import base64
import io
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def data_url(ink: np.ndarray) -> str:
    """`ink` is 8 by 8, from 0 to 16."""
    small, file = Image.fromarray((255 - ink * 255 / 16).astype("uint8")), io.BytesIO()
    small.resize((64, 64), Image.Resampling.BICUBIC).save(file, "WEBP", quality=90)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, default=70)
    parser.add_argument("--held-out", type=int, default=50)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    arguments, digits = parser.parse_args(), load_digits()
    by_digit = [
        [ink for ink, label in zip(digits.images, digits.target, strict=True) if label == digit]
        for digit in range(10)
    ]
    for each in by_digit:
        random.Random(0).shuffle(each)
    # The digits take turns, so any tenfold count is balanced.
    rows = [(digit, ink) for turn in zip(*by_digit, strict=False) for digit, ink in enumerate(turn)]
    if arguments.train + arguments.held_out > len(rows):
        parser.error(f"There are {len(rows)} images in all.")
    tables = {"held_out": rows[: arguments.held_out], "train": rows[arguments.held_out :][: arguments.train]}
    for name, table in tables.items():
        lines = (json.dumps({"digit": str(digit), "image": data_url(ink)}) + "\n" for digit, ink in table)
        (arguments.folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
