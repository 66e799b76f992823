"""Takes a nested batch apart on the host, and puts it together again around device arrays."""

import copy
import numbers
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

_PLAIN = (str, bytes, numbers.Number, type(None))


class Slot:
    """An array's place in a batch. `dtype` is the target library's."""

    __slots__ = ("dtype", "shape", "size")

    def __init__(self, shape: tuple[int, ...], dtype: object, size: int) -> None:
        self.shape, self.dtype, self.size = shape, dtype, size


def rebuild(node: object, convert: Callable[[Any], object]) -> object:
    """A copy of the containers, with `convert` applied to all else from left to right."""
    if isinstance(node, tuple | list):
        items = [rebuild(item, convert) for item in node]
        make: Callable[..., object] = type(node)
        return make(*items) if hasattr(node, "_fields") else make(items)
    # The first test only saves the time of the second, which goes through an abstract class.
    if not hasattr(node, "keys") or not isinstance(node, Mapping):
        return convert(node)
    values = {key: rebuild(value, convert) for key, value in node.items()}
    if type(node) is dict or not isinstance(node, MutableMapping):
        return values
    # Only a type that knows how to copy itself is sure not to share its items with the copy.
    if not isinstance(node, dict) and not hasattr(node, "__copy__"):
        return values
    twin = copy.copy(node)
    for key, value in values.items():
        twin[key] = value
    return twin


class Splitter:
    """Swaps a batch's arrays for slots. `dtype_named` gives the target's type, or None."""

    def __init__(self, dtype_named: Callable[[str], object]) -> None:
        self._dtype_named = dtype_named
        self._dtypes: dict[object, object] = {}
        self._slots: list[Slot] = []
        self._contents: list[object] = []

    def split(self, batch: object) -> tuple[object, list[Slot], list[object]]:
        """The batch with slots, the slots in order, and for each what `Feed.put` takes."""
        skeleton = rebuild(batch, self._leaf)
        slots, contents, self._slots, self._contents = self._slots, self._contents, [], []
        return skeleton, slots, contents

    def _leaf(self, leaf: Any) -> object:  # noqa: ANN401
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        kind = type(leaf)
        # Another thread may be halfway through importing either.
        if issubclass(kind, getattr(numpy, "ndarray", ())):
            if kind.__name__ != "ndarray" and hasattr(leaf, "mask"):
                raise TypeError("prefetch would lose a masked array's mask: pass that separately")
            dtype = self._dtype(leaf.dtype)
            if not (leaf.flags.c_contiguous and leaf.dtype.isnative):
                leaf = leaf.astype(leaf.dtype.newbyteorder("="), order="C")
            content = leaf
        elif issubclass(kind, getattr(torch, "Tensor", ())):
            leaf = _dense(leaf, torch)
            dtype = self._dtype(leaf.dtype)
            content = (leaf.data_ptr(), leaf.nbytes, leaf)
        elif isinstance(leaf, (*_PLAIN, getattr(numpy, "generic", ()))):
            return leaf
        else:
            raise TypeError(
                f"prefetch found a {type(leaf).__qualname__} in a batch. It takes NumPy arrays, "
                "CPU tensors, numbers, strings and None, in tuples, lists and dicts"
            )
        slot = Slot(tuple(leaf.shape), dtype, leaf.nbytes)
        self._slots.append(slot)
        self._contents.append(content)
        return slot

    def _dtype(self, source: object) -> object:
        if (known := self._dtypes.get(source)) is not None:
            return known
        name = getattr(source, "name", None) or str(source).removeprefix("torch.")
        if (dtype := self._dtype_named(name)) is None:
            raise TypeError(f"prefetch cannot deliver an array of {name}: convert it first")
        return self._dtypes.setdefault(source, dtype)


def _dense(tensor: Any, torch: Any) -> Any:  # noqa: ANN401
    """A tensor that nobody else holds, with the values in row-major order at its address."""
    # Another thread may give the original a new storage at any moment, as `set_` does. The alias
    # keeps the old one, and the address, size and shape that go with it. It is no help against
    # `resize_` or `share_memory_`, which move the bytes of the storage itself.
    tensor = tensor.detach()
    if not tensor.is_cpu:
        raise TypeError(
            f"prefetch takes tensors on the CPU, and this one is on {tensor.device}: "
            "leave it out of the batch, or call its cpu()"
        )
    is_special = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested
    if is_special or (tensor.data_ptr() == 0 and tensor.numel() > 0):
        raise TypeError(
            "prefetch takes only dense tensors that hold their own values: "
            "convert a sparse, quantized or nested one first, or pass its parts"
        )
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        return tensor.resolve_conj().resolve_neg().contiguous()
    return tensor
