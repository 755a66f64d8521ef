"""Usage: KIND PATH MAX_BYTES FIELD...

Writes a dump of torch, NumPy, Parquet or safetensors as JSONL, a line for each rollout. Other
fields than those named are null. It runs no code from the file. On a failure, its last words on
standard error are the message.
"""

# ruff: noqa: E402
import sys

sys.path[:] = [folder for folder in sys.path if folder]  # nothing is imported from beside a dump

import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import Any

Row = dict[str, Any]
KIND, PATH, MAX_BYTES, FIELDS = sys.argv[1], sys.argv[2], int(sys.argv[3]), set(sys.argv[4:])


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        sys.exit(f"it expands to more than the limit of {MAX_BYTES >> 20} MiB")


def load_torch() -> Any:
    import torch

    if torch.__version__ < "2.6":
        sys.exit(f"torch {torch.__version__} can be made to run code from a file; 2.6 cannot")
    try:
        return torch.load(PATH, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if name := re.search(r"GLOBAL (\S+)", str(error)):
            sys.exit(f"loading it would run {name[1]}; save only tensors, lists and dicts")
        sys.exit("torch cannot load it without running code; save it with torch.save")


def load_numpy() -> Any:
    import numpy

    try:
        data = numpy.load(PATH, allow_pickle=False)
        if not isinstance(data, numpy.ndarray):
            return dict(data)
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        sys.exit("it needs pickle, which can run code; save padded arrays and a mask")
    return {name: data[name] for name in data.dtype.names} if data.dtype.names else data


def load_safetensors() -> Any:
    from safetensors.torch import load_file

    return load_file(PATH)


def parquet_rows() -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(PATH)
    names = file.schema_arrow.names
    wanted = [name for name in names if name.lower() in FIELDS]
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    check_size(sum(group.total_byte_size for group in groups))
    for batch in file.iter_batches(batch_size=16, columns=wanted or names[:1]):
        for row in batch.to_pylist():
            yield dict.fromkeys(names) | row


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def is_batch(value: Any) -> bool:
    return is_sequence(value) and len(value) > 0 and is_sequence(value[0])


def rows_of(data: Any) -> Iterator[Any]:
    """From a list of rows, a dict of columns or bare logprobs, any of which may be under a key."""
    if is_sequence(data):
        has_rows = len(data) > 0 and isinstance(data[0], dict)
        yield from data if has_rows else rows_of({"logprobs": data})
        return
    if not isinstance(data, dict):
        sys.exit(f"it holds a {type(data).__name__}, and no list or dict of rollouts")
    for key in ("samples", "rollout_data", "batch"):
        if isinstance(data.get(key), list | dict):
            yield from rows_of(data[key])
            return
    columns = {key: value for key, value in data.items() if str(key).lower() in FIELDS}
    sizes = {key: len(value) for key, value in columns.items() if is_sequence(value)}
    if not any(map(is_batch, columns.values())):
        yield data
    elif len(set(sizes.values())) > 1:
        sys.exit(f"its fields have different numbers of rows: {sizes}")
    else:
        for i in range(max(sizes.values())):
            yield data | {key: columns[key][i] for key in sizes}


def plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value.tolist()


def main() -> None:
    if KIND in ("pkl", "pickle"):
        sys.exit("a pickle can run code, so it is not read; use torch.save or JSONL")
    if PATH.lower().endswith(".gz"):
        sys.exit("only JSONL is read gzipped; unpack it")
    if KIND != "parquet" and zipfile.is_zipfile(PATH):
        with zipfile.ZipFile(PATH) as archive:
            check_size(sum(member.file_size for member in archive.infolist()))
    loaders = {"npy": load_numpy, "npz": load_numpy, "safetensors": load_safetensors}
    for row in parquet_rows() if KIND == "parquet" else rows_of(loaders.get(KIND, load_torch)()):
        kept = {str(key): row[key] if str(key).lower() in FIELDS else None for key in row}
        print(json.dumps(kept, default=plain))


try:
    main()
except ModuleNotFoundError as error:
    sys.exit(f"{sys.executable} has no {error.name}; install it there, or set DETCHECK_PYTHON")
except Exception as error:
    sys.exit(f"cannot read it: {type(error).__name__}: {error}".strip().partition("\n")[0])
