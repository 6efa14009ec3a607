from webapp.trajectories import admin

PATH = "/admin/trajectories/rollout/"


def test_a_new_search_or_filter_begins_at_the_newest_again(browser, store_group, monkeypatch):
    monkeypatch.setattr(admin, "MATCHES_AT_ONCE", 2)
    ids = [row.pk for row in store_group([1.0] * 5)]
    older = browser.get(PATH + browser.get(PATH, {"q": "hi"}).context["cl"].older)
    listed = older.context["cl"]
    assert [row.pk for row in listed.result_list] == [ids[2], ids[1]]
    assert 'name="id__lt"' not in older.text and "id__lt" not in listed.get_query_string(
        {"reward": "Unscored"}
    )
    assert f"id__lt={ids[1]}" in listed.older and f"id__lt={ids[3]}" in listed.get_query_string({"p": 2})
