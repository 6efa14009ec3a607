import pytest


@pytest.mark.parametrize("kind", ["datasets", "environments"])
def test_labels_are_patched_filtered_and_leave_the_content_alone(api, browser, dataset, environment, kind):
    path = f"{kind}/{dataset if kind == 'datasets' else environment}/"
    before, labels = (
        api.get(path).json(),
        {"name": "Old one", "tags": ["v1"], "notes": "Noisy.", "archived": True},
    )
    assert api.patch(path, labels).json() == api.get(path).json() == before | labels
    assert [len(api.results(f"{kind}/", tag=tag)) for tag in ("v1", "v2")] == [1, 0]
    assert [
        f'href="/{path}"' in browser.get(f"/{kind}/{query}").text for query in ("", "?archived=only")
    ] == [False, True]
    assert "Noisy." in browser.get(f"/{path}").text


def test_a_dataset_goes_only_after_its_environment(api, dataset, environment, definition):
    api.patch(f"environments/{environment}/", {"tags": ["v1"]})
    revised = api.put(f"environments/{environment}/", definition | {"prompt": {"user": "{{ text }}?"}}).json()
    assert (revised["revision"], revised["tags"]) == (2, ["v1"])
    refused = api.delete(f"datasets/{dataset}/")
    assert refused.status_code == 409 and "vowels" in refused.text
    assert [
        api.delete(path).status_code for path in (f"environments/{environment}/", f"datasets/{dataset}/")
    ] == [204, 204]
    assert api.upload(b"text,label\nhello,007\nworld,2\n").json()["reused"] is False


def test_two_splits_have_their_own_names(api, dataset):
    splits = [api.create(f"datasets/{dataset}/split/", size=1, seed=seed) for seed in (0, 1)]
    names = [split[part]["name"] for split in splits for part in ("training", "held_out")]
    assert names == ["rows (training)", "rows (held out)", "rows (training 2)", "rows (held out 2)"]
