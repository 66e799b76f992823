"""The infeed as a Python generator, with the source on a thread of its own."""

import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Literal

from . import _native, _targets
from ._batches import Slot, Splitter, rebuild
from ._errors import Error

_TARGETS: dict[str, Callable[[int | None], _targets.Target]] = {
    "torch": _targets.Torch,
    "cupy": _targets.CuPy,
    "dlpack": _targets.DLPack,
}
# How long stopping waits for the source to finish the batch that it is making, in seconds.
_GRACE = 0.5


def prefetch(
    batches: Iterable[Any],
    depth: int = 2,
    *,
    to: Literal["torch", "cupy", "dlpack"] | None = None,
    device: int | None = None,
) -> Generator[Any, None, None]:
    """Yield each batch with its arrays on the GPU, while a thread reads and stages the next ones.

    A batch is a NumPy array or a CPU tensor, or tuples, lists and dicts of them. It is ready for
    work on the stream that is current when it is yielded. The source may reuse its arrays.

    Args:
        batches: The source. What it raises is raised here, after the batches before it.
        depth: The most batches that are read ahead.
        to: The kind of array. By default the first imported of torch for CUDA and CuPy, or DLPack.
        device: The GPU's ordinal. By default the library's current one, or 0 for DLPack.
    """
    if operator.index(depth) < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    is_mock = _native.uses_mock()
    kind = ("dlpack" if is_mock else _imported_library()) if to is None else to
    if kind not in _TARGETS:
        raise ValueError(f"`to` must be 'torch', 'cupy' or 'dlpack', not {to!r}")
    if is_mock and kind != "dlpack":
        raise Error(f"{kind} cannot use the mock's memory: pass to='dlpack'")
    target = _TARGETS[kind](None if device is None else operator.index(device))
    return start(batches, depth, target)


def _imported_library() -> str:
    # A build of PyTorch for the CPU alone may be there just to load the data.
    if (torch := sys.modules.get("torch")) and torch.version.cuda:
        return "torch"
    return "cupy" if sys.modules.get("cupy") else "dlpack"


def start(
    batches: Iterable[Any], depth: int, target: _targets.Target
) -> Generator[Any, None, None]:
    feed = _native.Feed(target.device, depth, not isinstance(target, _targets.DLPack))
    # On this thread, since a DataLoader forks its workers and sets signal handlers here.
    work = (feed, iter(batches), Splitter(target.dtype_named))
    producer = threading.Thread(target=_produce, args=work, name="tightfit-prefetch", daemon=True)
    # It runs once: when the generator ends, is closed or is collected, or else at exit.
    stop = weakref.finalize(producer, _stop, feed, weakref.ref(producer), os.getpid())
    consumer = _consume(feed, target, producer, stop)
    next(consumer)
    return consumer


def _produce(feed: _native.Feed, batches: Iterator[Any], splitter: Splitter) -> None:
    """Queue a label for each batch, and then the exception that ends the source."""
    try:
        while True:
            skeleton, slots, contents = splitter.split(next(batches))
            if not feed.put((skeleton, slots), contents):
                return
    except BaseException as end:
        feed.end(end)


def _consume(
    feed: _native.Feed,
    target: _targets.Target,
    producer: threading.Thread,
    stop: Callable[[], object],
) -> Generator[Any, None, None]:
    owner = os.getpid()
    try:
        producer.start()
        # `start` runs up to here, so that reading begins at once and closing always stops it.
        yield None
        while type(label := _peek(feed, owner)) is tuple:
            yield _fill(label[0], iter(target.pop(feed, label[1])))
        if label is not None and not isinstance(label, StopIteration):
            raise label
    finally:
        stop()


def _peek(feed: _native.Feed, owner: int) -> Any:  # noqa: ANN401
    if os.getpid() != owner:
        raise Error("a forked child cannot go on with its parent's prefetch: spawn a process")
    return feed.peek()


def _fill(skeleton: object, arrays: Iterator[object]) -> object:
    if type(skeleton) is Slot:
        return next(arrays)
    return rebuild(skeleton, lambda leaf: next(arrays) if type(leaf) is Slot else leaf)


def _stop(feed: _native.Feed, producer: weakref.ref[threading.Thread], owner: int) -> None:
    # A forked child has no producer, and the queue's lock may be held there for good.
    if os.getpid() != owner:
        return
    feed.close()
    thread = producer()
    if thread and thread.is_alive() and thread is not threading.current_thread():
        thread.join(_GRACE)
