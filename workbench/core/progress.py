"""Progress reporting: a tqdm bar by default, or calls to a listener."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from contextvars import ContextVar

ProgressListener = Callable[[str, int, int | None], None]

_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


class Cancelled(BaseException):
    """Derives from BaseException, so that `except Exception` does not treat it as a failure."""


@contextmanager
def report_progress_to(listener: ProgressListener) -> Iterator[None]:
    """Send this thread's progress to `listener(label, index, total)`, which may raise to cancel."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def get_length(items: object) -> int | None:
    with suppress(TypeError):  # a DataLoader over a stream has a __len__ that raises
        return len(items) if isinstance(items, Sized) else None
    return None


def track_progress[Item](
    items: Iterable[Item], label: str, total: int | None = None
) -> Iterator[Item]:
    total = total or get_length(items)
    if (listener := _listener.get()) is None:
        from tqdm.auto import tqdm

        yield from tqdm(items, label, total, leave=False, delay=2)
        return
    for index, item in enumerate(items):
        listener(label, index, total)
        yield item


def check_cancellation(label: str) -> None:
    """Call the listener, which may raise Cancelled, during work that has no countable steps."""
    if listener := _listener.get():
        listener(label, 0, None)
