"""Small projects, as folders and as zip archives."""

import io
import os
import sqlite3
import zipfile
from contextlib import closing


def zipped(files, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    packed.seek(0)
    return packed


def write_tree(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def shop_database(path):
    """Three orders. It is in WAL mode, in which even a reader must make files beside it."""
    with closing(sqlite3.connect(path)) as database:
        database.executescript(
            "PRAGMA journal_mode=WAL; CREATE TABLE orders (total INT); INSERT INTO orders VALUES (5), (7), (9);"
        )
    return path.read_bytes()


def wheel(name, version, code):
    """A package that needs no index and no build: its file's name and content."""
    about = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": code,
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/RECORD": "",
    }
    return {f"{name}-{version}-py3-none-any.whl": zipped(files).read()}


def local_index(folder, monkeypatch):
    """Has pip's settings offer `tally` 1.0 and 2.0, and nothing else."""
    for version in ("1.0", "2.0"):
        write_tree(folder / "wheels", wheel("tally", version, f"VERSION = {version}"))
    write_tree(folder, {"config/pip/pip.conf": f"[global]\nno-index = true\nfind-links = {folder}/wheels"})
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    for name in ("XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        monkeypatch.setenv(name, str(folder / "config"))
