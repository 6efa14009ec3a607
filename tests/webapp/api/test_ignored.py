import pytest

IGNORED = '299 - "Ignored, since this route does not take it: {}"'.format


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("runs/?staus=failed&page_size=5", "staus"),
        ("runs/{run}/rollouts/?rewardmin=1&text=a&step=1", "rewardmin"),
        ("runs/{run}/?a%0D%0A%22=1&b", "a%0D%0A%22, b"),
        ("runs/?status=queued,failed&search=a&page_size=5&format=json", None),
        ("runs/{run}/rollouts/curve/?text=a&step=1&split=train", None),
        ("runs/{run}/rollouts/curve/?txt=a", "txt"),
        ("runs/{run}/curves/loss/?points=10", None),
    ],
)
def test_an_unknown_parameter_is_served_with_a_warning_that_names_it(api, tiny_run, path, names):
    response = api.get(path.format(run=tiny_run.pk))
    assert (response.status_code, response.headers.get("Warning")) == (200, names and IGNORED(names))


def test_so_is_a_key_for_a_route_that_takes_no_body(api, tiny_run):
    assert "Warning" not in api.post(f"runs/{tiny_run.pk}/pause/", {}).headers
    response = api.post(f"runs/{tiny_run.pk}/resume/", {"steps": 100})
    assert (response.json()["status"], response.headers["Warning"]) == ("queued", IGNORED("steps"))
    made = api.post("projects/", {"name": "Read"})
    assert made.status_code == 201 and "Warning" not in made.headers
