"""A replica's log: one line for each event, as text or as JSON."""

import logging
import sys
from datetime import UTC, datetime

import orjson

from warmfleet.cluster.settings import Settings


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class TextLines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{_time(record)} {record.message}"


class JsonLines(logging.Formatter):
    """A record that has `fields`, as the access log's do, gives them in place of a message."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "logger": record.name}
        message = record.getMessage().encode(errors="backslashreplace").decode()
        line |= getattr(record, "fields", None) or {"message": message}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(line).decode()


def start_log(settings: Settings) -> None:
    handler = logging.StreamHandler(sys.__stderr__)  # Serve may have redirected `sys.stderr`.
    handler.setFormatter(JsonLines() if settings.log_format == "json" else TextLines())
    own_log = logging.getLogger("warmfleet")
    own_log.handlers, own_log.propagate = [handler], False
    own_log.setLevel(settings.log_level.upper())
