#!/bin/sh
# Usage: install.sh FOLDER NAME...
# Installs real servers for a CPU, each once, from conda-forge and PyPI: vllm, sglang, ollama,
# llama.cpp, triton, and lmdeploy, of which only the request and reply classes can be used here.
set -eu

here=$(dirname "$(realpath "$0")")
mkdir -p "$1"
cd "$1"
shift
top=$PWD
packages=lib/python3.13/site-packages
export UV_NATIVE_TLS=1

conda() { # PREFIX PACKAGE...
    prefix=$1
    shift
    micromamba create --yes --quiet --channel conda-forge --prefix "$top/$prefix" "$@"
}

# PyPI's torch and triton are built for CUDA, so no package may bring them along.
pip_install() { # PREFIX ARGUMENT...
    prefix=$1
    shift
    torch/bin/uv pip install --quiet --python "$prefix/bin/python" --override "$here/no-cuda.txt" "$@"
}

# An environment that has only conda-forge's torch in it. The servers' other needs conflict.
borrow_torch() { # PREFIX
    need torch
    torch/bin/python -m venv --without-pip "$1"
    ln -s "$top/torch/$packages"/torch* "$top/torch/$packages/functorch" "$1/$packages"
    pip_install "$1" filelock fsspec jinja2 networkx setuptools sympy
    # Both servers import torchvision. Its compiled ops do not load on this torch, and are not used.
    torch/bin/uv pip install --quiet --python "$1/bin/python" --no-deps torchvision==0.29.2
    rm "$1/$packages/torchvision/_meta_registrations.py"
    touch "$1/$packages/torchvision/_meta_registrations.py"
}

install_torch() {
    conda torch python=3.13 'pytorch=2.14.1=cpu*' gxx=14 pip
    torch/bin/pip install --quiet uv setuptools-rust setuptools-scm wheel
}

install_vllm() {
    borrow_torch vllm
    VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.35.0 torch/bin/pip download --quiet --dest vllm \
        --no-deps --no-binary vllm --no-build-isolation vllm==0.35.0
    mkdir vllm/source
    tar --extract --file vllm/vllm-*.tar.gz --directory vllm/source --strip-components 1
    echo "$top/vllm/source" >"vllm/$packages/vllm.pth"
    pip_install vllm --requirement vllm/source/requirements/common.txt
    make --silent --jobs "$(nproc)" --directory vllm/source --file "$here/vllm-kernels.mk" TORCH="$top/torch"
}

install_sglang() {
    borrow_torch sglang
    torch/bin/uv pip install --quiet --python sglang/bin/python --no-deps sglang==1.0.1 triton==3.9.0
    pip_install sglang --requirement "$here/sglang-requirements.txt"
    cp "$here/sgl_kernel.py" "sglang/$packages"
}

install_ollama() {
    conda ollama 'ollama=0.24.0=cpu*'
}

install_llama_cpp() {
    conda llama.cpp 'llama.cpp=9222=cpu_*'
}

# NVIDIA's wheel holds the server and its Python back end, with a stub for each version of Python.
install_triton() {
    conda triton python=3.12 pip
    triton/bin/pip install --quiet nvidia-pytriton==0.7.0
    ln -s lib/python3.12/site-packages/pytriton/tritonserver triton/server
    cp triton/server/python_backend_stubs/3.12/triton_python_backend_stub triton/server/backends/python
}

install_lmdeploy() {
    need torch
    torch/bin/python -m venv --without-pip lmdeploy
    pip_install lmdeploy --no-deps lmdeploy==0.18.0
    pip_install lmdeploy openai pydantic shortuuid
}

# What an interrupted installation left is thrown away.
need() {
    [ ! -e "$1/installed" ] || return 0
    echo "Installing $1 into $top/$1"
    rm -rf "${top:?}/$1"
    ("install_$(echo "$1" | tr . _)")
    touch "$1/installed"
}

for name; do
    need "$name"
done
