"""Usage: foreign_taps.py FILE DRIFT ORDER NAME...

Writes a trace whose taps have those names. One that ends in `+` is that name, moved by DRIFT.
ORDER is the metadata's `order`, or empty for none.
"""

import sys

import traces

path, drift, order, *names = sys.argv[1:]
tensors = {"tokens": ("I32", [3], [5, 6, 7])}
for name in names:
    values = [1 + i / 8 + float(drift) * name.endswith("+") for i in range(12)]
    tensors[name.rstrip("+")] = ("F32", [3, 4], values)
traces.save(path, tensors, **({"order": order} if order else {}))
