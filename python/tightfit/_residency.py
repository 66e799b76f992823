"""Tags, and the calls that change where live memory is."""

import contextlib
import sys
from collections.abc import Iterator

from . import _native
from ._errors import Error

_names: set[str] = set()


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Give this name to what the thread allocates inside the block. The innermost tag counts.

    With PyTorch, backward passes inside the block run on this thread, so that gradients carry the
    tag too.

    Raises:
        tightfit.Error: Unless the name is 1 to 64 letters, digits or `_-.:/`.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(_native.set_tag, _native.set_tag(name))
        _names.add(name)
        torch = sys.modules.get("torch")
        if torch and torch.cuda.get_allocator_backend() == "tightfit":
            _native.set_tag(None)
            _make_workspaces()
            _native.set_tag(name)
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def _make_workspaces() -> None:
    """PyTorch makes cuBLAS's workspaces at a stream's first product, and keeps them for all later
    ones. So they must not carry a tag."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_current_stream_capturing():
        # Memory without a tag may be asleep, and then no product can run anyway.
        with contextlib.suppress(RuntimeError):
            square = torch.zeros(16, 16, device="cuda", dtype=torch.float16)
            torch.addmm(square[0], square, square) @ square


def _check(name: str | None) -> None:
    if name is not None and name not in _names and name not in _native.tags():
        raise Error(f"there is no tag {name!r}; the tags are {sorted(_names)}")


def sleep(tag: str | None = None, *, keep: bool = True) -> None:
    """Wait for the GPUs, and give a tag's memory back to the driver. With no tag, all memory.

    With `keep`, the contents go to the host. Without, they are zero after the wake. Until then its
    tensors may be deleted, but using one faults the GPU, and allocating with the tag fails.

    Raises:
        tightfit.OutOfMemoryError: If the host has no room for the contents. The tag is awake.
        tightfit.Error: If there is no such tag, or a graph is being captured.
    """
    _check(tag)
    _native.sleep(tag, keep)


def wake(tag: str | None = None) -> None:
    """Put memory behind the same addresses, so that tensors and captured graphs are valid again.

    Raises:
        tightfit.OutOfMemoryError: If a GPU has no room. There the tag still sleeps, and is whole.
    """
    _check(tag)
    _native.wake(tag)


def set_cold(tag: str, cold: bool = True, *, device: int = 0) -> None:
    """With `overflow`, let a tag have only the GPU memory that the rest has not needed.

    That holds for its new memory at once, and for what it has from the next `rebalance`.
    """
    _native.set_cold(device, tag, cold)


def rebalance() -> int:
    """Bring what has overflowed back to the GPU as far as it fits, in exchange for cold memory.

    It waits for the GPUs, and no other thread may use them meanwhile. Returns the bytes that moved.
    """
    return _native.rebalance()
