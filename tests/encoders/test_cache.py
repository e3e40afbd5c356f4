import sqlite3
from contextlib import closing

import numpy as np
import pytest

from wardround.encoders.cache import KeyValueCache
from wardround.encoders.pretrained import build_standalone_encoder
from wardround.study import ImageSpec

ENTRIES = {bytes([index]): bytes([index]) * 600 for index in range(50)}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WARDROUND_CACHE", str(tmp_path))
    return tmp_path


def execute_script(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.mark.parametrize("value", ["zeroblob(length(vector))", "substr(vector, 1, 7)", "CAST(x'ff' AS TEXT)", "3"])
def test_encode_probe_recomputes_a_corrupt_entry(cache_directory, tiny_encoders, value):
    spec = ImageSpec(encoder=tiny_encoders["image_encoder"], size=32)
    expected = build_standalone_encoder(spec).encode_probe()
    [path] = cache_directory.glob("features/*")
    execute_script(path, f"UPDATE features SET vector = {value}")
    np.testing.assert_array_equal(build_standalone_encoder(spec).encode_probe(), expected)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("SELECT vector FROM features").fetchall() == [(expected.tobytes(),)]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: b"not a database" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
        lambda data: data.replace(b"CREATE TABLE", b"CREATE \xff\xfeBLE"),
        lambda data: data.replace(b"value BLOB", b"vaxue BLOB"),
        lambda data: data.replace(b"\x07" * 600, b"\x08" * 600),
    ],
    ids=["header", "truncated", "pages", "schema", "column name", "value"],
)
def test_get_returns_no_wrong_value_from_a_corrupt_file(cache_directory, corrupt):
    with closing(KeyValueCache("items", "test")) as cache:
        cache.put(ENTRIES.items())
    path = cache_directory / "items/test.sqlite"
    path.write_bytes(corrupt(path.read_bytes()))
    with closing(KeyValueCache("items", "test")) as cache:
        assert {cache.get(key) == value or cache.get(key) for key, value in ENTRIES.items()} - {True} == {None}
        cache.put(ENTRIES.items())
        assert {key: cache.get(key) for key in ENTRIES} == ENTRIES


def test_get_keeps_the_rows_of_a_table_without_checksums(cache_directory):
    (cache_directory / "reports").mkdir()
    execute_script(
        cache_directory / "reports/test.sqlite",
        "CREATE TABLE reports (key BLOB PRIMARY KEY, reply TEXT NOT NULL); INSERT INTO reports VALUES (x'01', 'Œdème')",
    )
    with closing(KeyValueCache("reports", "test", "reply")) as cache:
        cache.put([(b"\2", b"Clear")])
        assert [cache.get(b"\1"), cache.get(b"\2")] == ["Œdème".encode(), b"Clear"]
