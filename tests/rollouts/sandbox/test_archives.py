import io
import random
import stat
import subprocess
import zipfile

import pytest

from rollouts.errors import InvalidInput, TooLarge
from rollouts.sandbox import archives
from rollouts.sandbox.archives import digest_of, read_archive
from rollouts.sandbox.folders import write_files
from tests.support.archives import write_tree, zipped


def link(name):
    info = zipfile.ZipInfo(name)
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    return info


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"../out": ""}, "not a file's name inside"),
        ({"/tmp/out": ""}, "not a file's name inside"),
        ({"a/../../out": ""}, "not a file's name inside"),
        ({"a": "", "a/b": ""}, "both a file and a folder"),
        ({"a": "", zipfile.ZipInfo("a"): ""}, "twice"),
        ({link("a"): "/tmp"}, "is a link"),
        ({"a/" * 32 + "b": ""}, "32 levels"),
        ({"a" * 256: ""}, "not a file's name inside"),
        ({"only/": ""}, "no file"),
    ],
)
def test_what_is_no_plain_file_of_the_folder_is_refused(files, problem):
    with pytest.raises(InvalidInput, match=problem):
        read_archive(zipped(files))


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_UNPACKED_BYTES", "MAX_LISTING_BYTES"])
def test_each_bound_is_checked_before_anything_is_unpacked(monkeypatch, limit):
    packed = zipped({str(number): "xx" for number in range(101)})
    monkeypatch.setattr(archives, limit, 100)
    with pytest.raises(TooLarge, match="limit"):
        read_archive(packed)


def test_a_file_that_understates_its_size_or_could_unpack_unbounded_is_refused():
    content = bytearray(zipped({"bomb": "0" * 100_000}).read())
    size = content.index(b"PK\x01\x02") + 24
    content[size : size + 4] = (10).to_bytes(4, "little")
    with pytest.raises(InvalidInput, match="'bomb' is damaged"):
        digest_of(read_archive(io.BytesIO(content)))
    with pytest.raises(InvalidInput, match="deflate"):
        read_archive(zipped({"a": "b"}, zipfile.ZIP_BZIP2))


def test_damage_anywhere_is_bad_input_and_no_crash():
    chance, whole, refused = random.Random(0), zipped({"é/a.py": "print(1)\n" * 9, "b": "c"}).read(), 0
    for _ in range(1500):
        content = bytearray(whole)
        for at in chance.sample(range(len(content)), 2):
            content[at] = chance.choice([0, 255, chance.randrange(256)])
        try:
            digest_of(read_archive(io.BytesIO(content)))
        except InvalidInput:
            refused += 1
    assert refused > 500


def test_another_programs_archive_unpacks_whole_and_never_through_a_link(tmp_path):
    source = write_tree(tmp_path / "source", {"bin/run": b"\x7fELF\0", "data/é.db": bytes(range(256)) * 9000})
    (source / "bin/run").chmod(0o755)
    subprocess.run(["git", "init", "-q"], cwd=source, check=True)
    script = "git add . && git archive --format=zip $(git write-tree)"
    packed = subprocess.check_output(script, shell=True, cwd=source)
    target, outside = (
        write_tree(tmp_path / "target", {"old": ""}),
        write_tree(tmp_path / "outside", {"x": ""}),
    )
    (target / "data").symlink_to(outside)
    write_files(target, read_archive(io.BytesIO(packed)), None)
    assert (target / "data/é.db").read_bytes() == (source / "data/é.db").read_bytes()
    assert [(target / name).stat().st_mode & 0o777 for name in ("bin/run", "data/é.db")] == [0o755, 0o644]
    assert [each.name for each in outside.iterdir()] == ["x"]
