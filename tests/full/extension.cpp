// Sound kernels that PyTorch's dispatcher never sees.
#include <ATen/ops/empty_like.h>
#include <torch/csrc/utils/pybind.h>

// In fp32, whatever T is, and with a rounding that depends on the batch.
template <typename T> static at::Tensor third_of(const at::Tensor &x)
{
    at::Tensor y = at::empty_like(x);
    const T *from = static_cast<const T *>(x.data_ptr());
    T *to = static_cast<T *>(y.data_ptr());
    float scale = static_cast<float>(x.numel() + 1);
    for (long i = 0; i < x.numel(); i++)
        to[i] = static_cast<float>(from[i]) * scale / (3 * scale);
    return y;
}

PYBIND11_MODULE(extension, m)
{
    m.def("narrows", [](const at::Tensor &x) {
        return x.scalar_type() == at::kDouble ? third_of<double>(x) : third_of<float>(x);
    });
    m.def("assumes_fp32", third_of<float>);
    m.def("count", [](long n) { return n; });
}
