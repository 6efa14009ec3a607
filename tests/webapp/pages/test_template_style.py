from pathlib import Path

TEMPLATES = Path(__file__).parents[3] / "templates"
MAX_LINE_LENGTH = 160


def test_no_line_of_a_template_is_too_long():
    lengths = {
        f"{path.relative_to(TEMPLATES)}:{number}": len(line)
        for path in TEMPLATES.rglob("*.html")
        for number, line in enumerate(path.read_text().splitlines(), 1)
    }
    assert lengths
    assert [place for place, length in lengths.items() if length > MAX_LINE_LENGTH] == []
