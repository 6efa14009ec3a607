"""Ways in which models write a final answer."""

WRAPPINGS = {
    "bare": "{}",
    "boxed": "So we get \\boxed{{{}}}.",
    "display": "Adding 3 and 4 parts:\n\\[\n\\boxed{{{}}}\n\\]",
    "dollars": "After 2 steps, the result is ${}$.",
    "tags": "<answer>{}</answer>",
    "thought": "<think>Perhaps 12345, or 99.</think>\n<answer>\n{}\n</answer>",
    "hashes": "First 3 + 4 = 7.\n#### {}",
    "sentence": "There are 2 cases. The answer is {}.",
    "label": "Step 1 is done.\nAnswer: {}",
    "bold": "**Final answer:** **{}**",
}
# Each is an answer, another spelling of it, and a wrong one that is near it.
EXPRESSIONS = [
    (r"\frac{1}{2}", "0.5", r"\frac{1}{3}"),
    (r"\frac{3}{4}", "3/4", "3"),
    (r"-\frac{7}{3}", r"\dfrac{-7}{3}", r"\frac{7}{3}"),
    (r"\frac{22}{7}", r"\frac{44}{14}", "22"),
    (r"1\frac{1}{2}", "1.5", "1"),
    (r"2\sqrt{3}", r"\sqrt{12}", "2"),
    (r"\sqrt{2}", "√2", "2"),
    (r"\frac{\sqrt{3}}{2}", r"\frac{1}{2}\sqrt{3}", r"\frac{\sqrt{2}}{2}"),
    (r"1+\sqrt{5}", r"\sqrt{5} + 1", r"1-\sqrt{5}"),
    (r"\sqrt[3]{16}", r"2\sqrt[3]{2}", "4"),
    (r"3\pi", "3π", "3"),
    ("[0, 1)", r"\left[0,1\right)", "[0, 1]"),
    (r"(-\infty, 3]", "(-∞, 3]", r"(-\infty, 3)"),
    (r"(2, \infty)", r"(2,+\infty)", r"[2, \infty)"),
    (r"[\frac{1}{2}, 4]", "[0.5, 4]", "[1, 4]"),
    (r"(-\infty, 1) \cup (2, \infty)", r"(2, \infty) \cup (-\infty, 1)", r"(-\infty, 1)"),
    ("1234567", "1,234,567", "1,234"),
    ("12000", "12 000", "12"),
    ("0.00001", "1e-5", "1"),
    ("-4", "\u22124", "4"),
]
