import pytest

from webapp.environments.models import Dataset
from webapp.environments.starters import starter_prompt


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
