"""Wait out a busy hub for half a minute, and no longer.

huggingface_hub resumes a broken download, and that is left to it. Its retries of a status do not suit us: they leave
out a 503 on the download itself, obey a Retry-After of any length, and also go on when there is no network at all.
"""

import itertools
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import Any, TypeVar

T = TypeVar("T")

PATIENCE = 30  # seconds after the first failure, by which the last try must begin
_PAUSES = (1, 2, 4, 8)
_BUSY = (408, 429, 500, 502, 503, 504)
# By name, because the releases of huggingface_hub use different HTTP packages.
_DROPPED = ("RemoteProtocolError", "ReadError", "ReadTimeout", "WriteError", "WriteTimeout")


class Unavailable(ConnectionError):
    """The hub is there, but went on failing."""


class _Busy(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__(f"HTTP {response.status_code} {responses[response.status_code]}")
        self.seconds = _asked_pause(response.headers)


def patiently(request: Callable[[], T]) -> T:
    """`request` calls huggingface_hub. It is tried again after a busy status or a dropped connection."""
    began = None
    for tries, pause in enumerate(itertools.chain(_PAUSES, [float("inf")]), 1):
        try:
            with _raising_when_busy():
                return request()
        except _Busy as busy:
            failure: Exception = busy
            what, asked = f"it answered {busy}", busy.seconds
        except Exception as error:
            if not _is_dropped(error):
                raise
            failure, what, asked = error, f"the connection broke off ({type(error).__name__})", 0
        began = time.monotonic() if began is None else began
        if time.monotonic() - began + max(pause, asked) > PATIENCE:
            when = f"It asks for a pause of {asked:.0f} s" if asked else "Try again later"
            what += f", on the last of {tries} tries" * (tries > 1)
            break
        time.sleep(max(pause, asked))
    raise Unavailable(f"{what}. {when}.") from failure


@contextmanager
def _raising_when_busy() -> Iterator[None]:
    """A busy status raises before huggingface_hub can sleep on it. Other threads' requests are left alone."""
    from huggingface_hub import get_session

    thread = threading.get_ident()

    def check(response: Any) -> None:
        if response.status_code in _BUSY and threading.get_ident() == thread:
            raise _Busy(response)

    hooks = get_session().event_hooks["response"]
    hooks.append(check)
    try:
        yield
    finally:
        hooks.remove(check)


def _asked_pause(headers: Any) -> float:
    """Retry-After holds seconds or a date. The hub's own limit says `r=0;t=SECONDS` when no request remains."""
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    limit = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(limit[1]) if limit else 0.0


def _is_dropped(error: BaseException | None) -> bool:
    """Was a connection made, and then lost? One that could not be made means that there is no network."""
    while error is not None:
        if type(error).__name__ in _DROPPED or isinstance(error, ConnectionResetError | ssl.SSLEOFError):
            return True
        error = error.__cause__ or error.__context__
    return False
