"""The trace format in ten lines."""

import json
import struct


def save(path, tensors, **metadata):
    """`tensors` maps each name to a dtype (F32 or I32), a shape and the values."""
    header, data = {"__metadata__": {"detcheck_trace": "1"} | metadata}, b""
    for name, (dtype, shape, values) in tensors.items():
        packed = struct.pack(f"<{len(values)}{dtype[0].lower()}", *values)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [len(data), len(data + packed)],
        }
        data += packed
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(json.dumps(header))) + json.dumps(header).encode() + data)
