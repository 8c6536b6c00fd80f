"""The requests and results of a batch job, in an SQLite file beside its output.

SQLite commits each result atomically, and sorts on disk, so a kill loses no result and memory use is constant.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from hashlib import sha256
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from actors.errors import RequestError
from serve_app.offline.batch_format import BatchFileError, format_error_line, parse_line, strip_line

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS properties (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS requests (line_number INTEGER PRIMARY KEY, custom_id BLOB UNIQUE, url TEXT, body BLOB);
CREATE TABLE IF NOT EXISTS queue (sort_key BLOB, line_number INTEGER, PRIMARY KEY (sort_key, line_number))
    WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS results (line_number INTEGER PRIMARY KEY, status INTEGER, line BLOB);
COMMIT;
"""
_NEXT_REQUEST_QUERY = """
SELECT sort_key, line_number, custom_id, url, body FROM queue CROSS JOIN requests USING (line_number)
WHERE (sort_key, line_number) > (?, ?) ORDER BY sort_key, line_number LIMIT 1
"""


class PendingRequest(NamedTuple):
    sort_key: bytes
    line_number: int
    custom_id: Any
    url: str
    body: bytes


class BatchJournal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = sqlite3.connect(path, timeout=0)
        try:
            self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            self._database.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise BatchFileError(f"another run-batch is using {path}") from None
            raise

    def load_input(self, lines: Iterable[bytes]) -> None:
        """Queue the requests of `lines`. When resuming, check instead that they are unchanged."""
        is_resuming = self._get_property("input file") is not None
        digest = sha256()
        with self._database:  # one transaction, so that a kill leaves no partial queue
            for line_number, line in enumerate(lines, 1):
                if content := strip_line(line):
                    digest.update(b"%d %b\n" % (line_number, content))
                    if not is_resuming:
                        self._add_line(line_number, content)
            self.check_property("input file", digest.hexdigest())
        self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the log holds a second copy of the input

    def check_property(self, name: str, value: str) -> None:
        """Record `value`, or raise `BatchFileError` if the interrupted job had another."""
        if self._get_property(name) not in (None, value):
            raise BatchFileError(
                f"the {name} differs from that of the interrupted job; restore it, or delete {self.path} to start again"
            )
        with self._database:
            self._database.execute("INSERT OR IGNORE INTO properties VALUES (?, ?)", (name, value))

    def requeue_errors(self, min_status: HTTPStatus) -> None:
        """Discard the responses that have at least `min_status`, so that their requests run again."""
        condition = "status >= ? AND line_number IN (SELECT line_number FROM requests)"
        with self._database:
            self._database.execute(
                f"INSERT INTO queue SELECT x'', line_number FROM results WHERE {condition}", [min_status]
            )
            self._database.execute(f"DELETE FROM results WHERE {condition}", [min_status])

    def iter_pending_requests(self) -> Iterator[PendingRequest]:
        """Each row is a separate query, because an open cursor would keep SQLite from truncating its log."""
        position = (b"", 0)
        while row := self._database.execute(_NEXT_REQUEST_QUERY, position).fetchone():
            request = PendingRequest(*row)
            position = (request.sort_key, request.line_number)
            yield request._replace(custom_id=msgspec.json.decode(request.custom_id))

    def record_result(self, request: PendingRequest, line: bytes, status: int) -> None:
        with self._database:
            self._insert_result(request.line_number, line, status)
            self._database.execute(
                "DELETE FROM queue WHERE sort_key = ? AND line_number = ?", (request.sort_key, request.line_number)
            )

    def iter_results(self) -> Iterator[bytes]:
        """Yield the output lines, in input order."""
        for (line,) in self._database.execute("SELECT line FROM results ORDER BY line_number"):
            yield line

    def count_pending(self) -> int:
        return self._query_value("SELECT count(*) FROM queue")

    def count_results(self) -> int:
        return self._query_value("SELECT count(*) FROM results")

    def count_errors(self) -> int:
        return self._query_value("SELECT count(*) FROM results WHERE status != 200")

    def get_first_error(self) -> dict[str, Any] | None:
        """Return the `error` object of the first output line that has one."""
        line = self._query_value("SELECT (SELECT line FROM results WHERE status != 200 ORDER BY line_number)")
        return line and msgspec.json.decode(line)["error"]

    def has_successful_result(self) -> bool:
        return self._query_value("SELECT EXISTS (SELECT 1 FROM results WHERE status = 200)")

    def close(self) -> None:
        self._database.close()

    def _add_line(self, line_number: int, line: bytes) -> None:
        request = parse_line(line)
        error = request.error
        if error is None:
            row = (line_number, msgspec.json.encode(request.custom_id), request.url, request.body)
            if self._database.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?)", row).rowcount:
                self._database.execute("INSERT INTO queue VALUES (?, ?)", (request.sort_key, line_number))
                return
            error = RequestError("An earlier line has the same `custom_id`.", code="duplicate_custom_id")
        self._insert_result(line_number, format_error_line(line_number, request.custom_id, error), error.status)

    def _insert_result(self, line_number: int, line: bytes, status: int) -> None:
        self._database.execute("INSERT INTO results VALUES (?, ?, ?)", (line_number, status, line))

    def _get_property(self, name: str) -> str | None:
        return self._query_value("SELECT (SELECT value FROM properties WHERE name = ?)", name)

    def _query_value(self, query: str, *parameters: Any) -> Any:
        (value,) = self._database.execute(query, parameters).fetchone()
        return value
