"""Takes the place of SGLang's compiled kernels, which PyPI has only for CUDA.

SGLang imports many of them by name, and with `--attention-backend torch_native` calls none.
"""

import functools


def refuse(name, *_, **__):
    raise NotImplementedError(f"this build of SGLang has no kernel {name}")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return functools.partial(refuse, name)
