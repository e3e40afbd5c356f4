"""The SQLite wrapper behind every cache. Entries derive from patient data, so only the owner can read the files."""

import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing

from wardround.errors import ConfigurationError, FileFormatError
from wardround.storage import create_private_file, get_cache_directory
from wardround.study import compute_json_digest

# Increment this whenever a change in decoding, resizing or pooling changes the features.
PREPROCESSING_VERSION = 2
FEATURE_TABLE, FEATURE_COLUMN = "features", "vector"  # stored
METADATA_TABLE = "encoders"  # stored

LOCK_TIMEOUT_SECONDS = 600
# All statements are fixed, so the generic SQLITE_ERROR means a damaged header or schema.
CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def get_requested_precision() -> str:
    """Return the value of WARDROUND_PRECISION: "auto", "float32" or "bfloat16"."""
    precision = os.environ.get("WARDROUND_PRECISION") or "auto"
    if precision not in ("auto", "float32", "bfloat16"):
        raise ConfigurationError(f"WARDROUND_PRECISION is {precision!r}. Use auto, float32 or bfloat16.")
    return precision


class KeyValueCache:
    """A bytes-to-bytes map in one SQLite file. A damaged entry is a cache miss, and a damaged file is emptied.

    Args:
        table: Name of the table, and of the file's subdirectory in the cache directory.
        name: File name without its extension.
        column: Name of the value column.
    """

    def __init__(self, table: str, name: str, column: str = "value") -> None:
        self._table, self._column = table, column
        self._path = create_private_file(get_cache_directory() / table / f"{name}.sqlite")
        self._connection: sqlite3.Connection | None = None

    def get(self, key: bytes) -> bytes | None:
        """Return the value of `key`, or None if it is absent or fails its checksum."""
        query = f"SELECT CAST({self._column} AS BLOB), CAST(checksum AS INTEGER) FROM {self._table} WHERE key = ?"
        row = self._run_transaction(lambda connection: connection.execute(query, (key,)).fetchone())
        value, checksum = row or (None, None)
        return value if value is not None and checksum == _compute_checksum(key, value) else None

    def put(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        """Insert or replace (key, value) pairs in one transaction."""
        rows = [(key, value, _compute_checksum(key, value)) for key, value in items]
        statement = f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?, ?)"
        self._run_transaction(lambda connection: connection.executemany(statement, rows))

    def delete(self, keys: Iterable[bytes]) -> None:
        """Remove the entries of `keys` in one transaction."""
        rows = [(key,) for key in keys]
        statement = f"DELETE FROM {self._table} WHERE key = ?"
        self._run_transaction(lambda connection: connection.executemany(statement, rows))

    def close(self) -> None:
        """Close the connection. The next operation opens another."""
        if self._connection:
            self._connection.close()
            self._connection = None

    def _run_transaction[Result](
        self, operation: Callable[[sqlite3.Connection], Result], *, retry: bool = True
    ) -> Result:
        try:
            with self._connection or self._open_connection() as connection:
                return operation(connection)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # SQLite's message may quote damaged bytes
            self.close()
            primary_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if not retry or primary_code not in CORRUPTION_CODES:
                raise FileFormatError(
                    f"The cache file {self._path} cannot be used ({error}). "
                    "Delete it, or move the cache with WARDROUND_CACHE."
                ) from error
        os.truncate(self._path, 0)  # unlike unlinking, keeps the file's mode and other processes' handles valid
        return self._run_transaction(operation, retry=False)

    def _open_connection(self) -> sqlite3.Connection:
        self._connection = connection = sqlite3.connect(self._path, timeout=LOCK_TIMEOUT_SECONDS)
        if "checksum" not in self._get_column_names(connection):
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                self._create_schema(connection)
        return connection

    def _create_schema(self, connection: sqlite3.Connection) -> None:
        """Create the table. A table from wardround 0.1 has no checksums, and keeps its rows."""
        table, column = self._table, self._column
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table} (key BLOB PRIMARY KEY, {column} BLOB NOT NULL)")
        if "checksum" not in self._get_column_names(connection):
            connection.create_function("compute_checksum", 2, _compute_checksum)
            connection.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
            connection.execute(f"UPDATE {table} SET checksum = compute_checksum(key, CAST({column} AS BLOB))")

    def _get_column_names(self, connection: sqlite3.Connection) -> list[str]:
        return [row[1] for row in connection.execute(f"PRAGMA table_info({self._table})")]


def open_feature_cache(key: object) -> closing[KeyValueCache]:
    """Open the feature cache for `key`: any JSON that identifies an encoder and its settings."""
    name = compute_json_digest([PREPROCESSING_VERSION, get_requested_precision(), key])[:32]
    return closing(KeyValueCache(FEATURE_TABLE, name, FEATURE_COLUMN))


def get_or_compute(name: str, key: object, compute: Callable[[], str]) -> str:
    """Memoize a string, such as a digest or a validation result, across processes.

    Args:
        name: Name of the cache file.
        key: Any JSON that identifies all inputs of `compute`.
        compute: Called on a cache miss. An exception is not cached.

    Returns:
        The cached or computed text.
    """
    entry_key = compute_json_digest(key).encode()
    with closing(KeyValueCache(METADATA_TABLE, name)) as entries:
        if (value := entries.get(entry_key)) is None:
            value = compute().encode()
            entries.put([(entry_key, value)])
    return value.decode()


def _compute_checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))
