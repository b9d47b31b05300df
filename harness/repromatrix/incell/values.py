"""Taking a recorded value apart into arrays and texts. It runs inside cells, for the probe."""

import array
import enum
import json
import sys
from typing import Any, Iterator, List, NamedTuple, Optional, Tuple

_DENSE_LIMIT = 1 << 24  # elements, up to which a sparse matrix is recorded as a dense one
_DEEPEST = 16
_LABELS = ("date", "datetime", "time", "timedelta", "Timestamp", "Timedelta", "Interval", "Period",
           "Decimal", "NAType", "NaTType", "PosixPath")  # fmt: skip
_LEAST_COUNT = 100  # from which a whole number would drown the floats beside it


class Part(NamedTuple):
    """One array or text of a recorded value."""

    name: str
    dtype: str  # the value's own type, or `str`
    layout: str  # NumPy's type string for the bytes
    shape: List[int]
    data: Any  # the bytes


def parts(name: str, value: Any, depth: int = 0) -> Iterator[Part]:
    """Yield the value whole if it is numbers or text, and otherwise each of its members."""
    if depth > _DEEPEST:
        raise TypeError(f"'{name}' is nested too deeply, or contains itself")
    if hasattr(value, "filled") and hasattr(value, "mask"):  # what lies under a mask is arbitrary
        yield from parts(f"{name} (mask)", sys.modules["numpy"].ma.getmaskarray(value))
        value = value.filled(0)
    if type(value).__name__ in ("deque", "dict_keys", "dict_values", "odict_values"):
        value = list(value)
    value = _dense(value)
    whole = _numbers(name, value) or _text(name, value)
    if whole:
        yield from whole
    else:
        for key, member in _members(name, value, depth):
            if member is not None:  # models leave the outputs that were not asked for as None
                yield from parts(f"{name}.{key}", member, depth + 1)
    if hasattr(value, "iloc"):  # pandas
        for axis in ("index", "columns"):
            labels = list(getattr(value, axis, ()))
            if labels != list(range(len(labels))):
                yield text_part(f"{name}.{axis}", "\n".join(map(_label, labels)))


def text_part(name: str, text: str) -> Part:
    data = text.encode("utf-8", "backslashreplace")
    return Part(name, "str", "|u1", [len(data)], data)


def _label(label: Any) -> str:
    return json.dumps(label, ensure_ascii=False, default=str)


def host_array(value: Any) -> Any:
    """Return a NumPy array for any framework's array, and other values as they are."""
    if hasattr(value, "asnumpy"):  # MXNet
        return value.asnumpy()
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        return value.get()
    if hasattr(value, "__array__"):
        import numpy

        return numpy.asarray(value)
    return value


def _dense(value: Any) -> Any:
    """Where a zero is stored is no part of a sparse matrix's value."""
    is_torch = "sparse" in str(getattr(value, "layout", ""))
    if not (is_torch or hasattr(value, "tocoo")):
        return value
    size = 1
    for length in value.shape:
        size *= length
    if size <= _DENSE_LIMIT:
        return value.to_dense() if is_torch else value.toarray()
    if is_torch:
        value = (value if value.is_sparse else value.to_sparse_coo()).coalesce()
        indices, values = value.indices(), value.values()
    else:
        value = value.tocoo(copy=True)
        value.sum_duplicates()
        indices, values = sys.modules["numpy"].array([value.row, value.col], "i8"), value.data
    kept = values != 0
    return {"shape": list(value.shape), "indices": indices[:, kept], "values": values[kept]}


def _numbers(name: str, value: Any) -> List[Part]:
    dtype = None
    if hasattr(value, "columns") and len(set(map(str, getattr(value, "dtypes", ())))) > 1:
        return []  # a column of ids would drown a column of scores
    if hasattr(value, "is_cuda") and hasattr(value, "detach"):
        dtype = str(value.dtype).replace("torch.", "")
        value = value.detach().cpu()
        if dtype.startswith(("bfloat", "float8")):
            value = value.float()
        try:
            value = value.numpy()
        except (RuntimeError, ImportError):  # torch without a NumPy that it can use
            value = value.tolist()
    value = host_array(value)
    if hasattr(value, "dtype") and hasattr(value, "ravel"):
        dtype = dtype or value.dtype.name
        if dtype.startswith(("bfloat", "float8")):
            value = value.astype("float32")
        if value.dtype.kind not in "biufc":
            return []
        return [Part(name, dtype, value.dtype.str, list(value.shape), value.ravel().view("u1"))]
    return _plain_numbers(name, value, dtype)


def _plain_numbers(name: str, value: Any, dtype: Optional[str]) -> List[Part]:
    """Take a Python number, or nested lists of numbers or of arrays."""
    flat = _flatten(value, lambda item: isinstance(item, (int, float, complex)))
    if flat is None:
        return []
    shape, numbers = flat
    if isinstance(value, (list, tuple)):  # a list of half-precision tensors keeps their tolerance
        for item in value:
            own = str(getattr(item, "dtype", "")).replace("torch.", "")
            if own == "bfloat16" or (own == "float16" and not dtype):
                dtype = own
    counts = [n if isinstance(n, int) and abs(n) >= _LEAST_COUNT else 0 for n in numbers]
    if any(counts) and _has(numbers, float):  # as in (step, loss)
        rest = [0 if count else number for count, number in zip(counts, numbers)]
        return [_packed(name, dtype, shape, rest), _packed(f"{name} (counts)", None, shape, counts)]
    return [_packed(name, dtype, shape, numbers)]


def _has(items: Any, kind: type) -> bool:
    return any(isinstance(item, kind) for item in items)


def _packed(name: str, dtype: Optional[str], shape: List[int], numbers: List[Any]) -> Part:
    data: Any
    if _has(numbers, complex):
        default, layout, data = "complex128", "c16", array.array("d")
        for number in numbers:
            data.extend([number.real, number.imag])
    elif _has(numbers, float):
        default, layout, data = "float64", "f8", array.array("d", numbers)
    else:
        default, layout, data = "int64", "i8", array.array("q", numbers)
    order = "<" if sys.byteorder == "little" else ">"
    return Part(name, dtype or default, order + layout, shape, data.tobytes())


def _text(name: str, value: Any) -> List[Part]:
    """Text is kept as it is, and labels as one on each line."""
    if hasattr(value, "columns"):  # a frame's columns each have their own type
        return []
    if isinstance(value, tuple) and _has(value, float):
        return []  # in ("loss", nan), the NaN is a result and no missing label
    value = host_array(value)
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "kind", None) in ("M", "m"):  # dates and durations
        value = value.astype(str)
    if hasattr(value, "tolist") and not getattr(dtype, "names", None):
        value = value.tolist()
    if isinstance(value, str):
        return [text_part(name, value)]
    if isinstance(value, (set, frozenset)):
        return [text_part(name, "\n".join(sorted(map(repr, value))))]
    shape, labels = _flatten(value, _may_be_label) or ([], [])
    if not any(_is_label(label) for label in labels):
        return []
    lines = [_label(label) for label in labels]
    if len(shape) > 1:
        lines.append(f"shape {shape}")
    return [text_part(name, "\n".join(lines))]


def _is_label(value: Any) -> bool:
    return isinstance(value, (str, bytes, enum.Enum)) or type(value).__name__ in _LABELS


def _may_be_label(value: Any) -> bool:
    is_missing = value is None or (isinstance(value, float) and value != value)
    return is_missing or _is_label(value) or isinstance(value, int)


def _flatten(value: Any, is_item: Any) -> Optional[Tuple[List[int], List[Any]]]:
    """Return the shape and the items of nested lists, if they are even and hold only items."""
    if is_item(value):
        return [], [value]
    if not isinstance(value, (list, tuple, range)):
        value = value if hasattr(value, "tolist") else host_array(value)
        return _flatten(value.tolist(), is_item) if hasattr(value, "tolist") else None
    row_shape: List[int] = []
    items = []
    for position, member in enumerate(value):
        row = _flatten(member, is_item)
        if row is None or (position and row[0] != row_shape):
            return None
        row_shape = row[0]
        items += row[1]
    return [len(value), *row_shape], items


def _members(name: str, value: Any, depth: int) -> List[Tuple[Any, Any]]:
    if hasattr(value, "to_pydict"):  # Arrow
        value = value.to_pydict()
    elif hasattr(value, "to_legacy_cache"):  # transformers' cache of keys and values
        value = value.to_legacy_cache()
    fields = getattr(getattr(value, "dtype", None), "names", None)
    if hasattr(value, "items"):  # a dict, a model's output, a pandas frame or series
        if hasattr(value, "columns") and hasattr(value, "iloc"):
            value = value.reset_index(drop=True)  # or each column would record the index again
        return list(value.items()) or [("length", 0)]
    if fields or hasattr(value, "columns"):
        return [(key, value[key]) for key in fields or value.columns]
    if hasattr(value, "_fields"):
        return list(zip(value._fields, value))
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", None):
        return list(enumerate(value))
    members = _attributes(value, depth)
    if not members:
        raise TypeError(f"'{name}' is a {type(value).__name__}, which holds no numbers or text")
    return members


def _attributes(value: Any, depth: int) -> List[Tuple[Any, Any]]:
    """Such things as an object's device and its methods are left out."""
    if callable(value) or isinstance(value, type(sys)):
        return []
    found = []
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    for key in list(names):
        if not key.startswith("_"):
            member = getattr(value, key)
            # Objects are followed only so far, since they often point back at their owner.
            if _holds_data(member) or (depth < 3 and _attributes(member, depth + 1)):
                found.append((key, member))
    return found


def _holds_data(value: Any) -> bool:
    signs = ("__array__", "tolist", "tocoo", "items", "__dataclass_fields__")
    plain = isinstance(value, (int, float, complex, list, tuple, set)) or _is_label(value)
    return plain or any(hasattr(value, sign) for sign in signs)
