# shellcheck shell=sh
# Sourced in the bundle's folder, $here. It puts on the search path the bundle's libraries, and then
# the places where cuBLASLt and NCCL may be: a toolkit, and the wheels that pip installs for PyTorch.
wheels=$("${DETCHECK_PYTHON:-python3}" -c '
import glob, sys
folders = [f for p in sys.path if p for f in sorted(glob.glob(glob.escape(p) + "/nvidia/*/lib"))]
print("".join(":" + folder for folder in folders))' 2>/dev/null) || wheels=
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${here:?}/lib:${CUDA_HOME:-/usr/local/cuda}/lib64$wheels"
