import pytest

from webapp.environments.models import Dataset
from webapp.environments.starters import answer_column, starter_images, starter_prompt


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ("ID,Customer message,Label", "{{ row['Customer message'] }}"),
        ("Ticket no,messageId,Customer name,reviewText,Label,Note", "{{ reviewText }}"),
        ("Unnamed: 0,tweet_id,tweet,sentiment", "{{ tweet }}"),
        ("id,context,question,source,answer", "Context: {{ context }}\nQuestion: {{ question }}"),
        ("idx,premise,hypothesis,label", "Premise: {{ premise }}\nHypothesis: {{ hypothesis }}"),
        ("ID,Prompt,Answer", ""),
        ("text", "{{ text }}"),
    ],
)
def test_a_new_environment_asks_the_likeliest_columns(columns, prompt):
    assert starter_prompt(Dataset(columns=columns.split(","))) == prompt


def test_images_are_shown_and_are_neither_text_nor_the_answer():
    dataset = Dataset(columns=["id", "breed", "photo"], image_columns=["photo"])
    assert (starter_images(dataset), answer_column(dataset)) == ("photo", "breed")
    assert "{{" not in starter_prompt(dataset)
    assert starter_images(Dataset(columns=["messages"], image_columns=["messages"])) == ""
