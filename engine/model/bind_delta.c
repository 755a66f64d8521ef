/* A gated delta net's weights, in the order of dc_scan_shape. */
#include "engine/model/binder.h"

static int n_channels(dc_scan_shape s)
{
    return s.n_heads * (2 * s.key_dim + s.group * s.value_dim);
}

static dc_weights *add_columns(dc_weights *out, dc_weights from, int first, int n)
{
    for (int i = 0; i < n; i++)
        *out++ = dc_weights_slice(from, first + i, 1, 0, from.k);
    return out;
}

dc_weights dc_bind_delta_inputs(dc_binder *b, const dc_tap *tap, const char *block, int k,
                                bool is_right)
{
    dc_scan_shape s = b->model->config.delta;
    dc_weights qkv = dc_bind(b, block, "in_proj_qkv.weight", n_channels(s), k, false);
    dc_weights gates = dc_bind(b, block, is_right ? "in_proj_b.weight" : "in_proj_a.weight",
                               s.n_heads * s.group, k, false);
    if (!gates.bytes) return gates;
    dc_weights *columns = dc_binder_parts(b, tap->width), *at = columns;
    for (int head = 0, half = s.group * s.value_dim / 2; head < s.n_heads; head++) {
        at = add_columns(at, qkv, (is_right * s.n_heads + head) * s.key_dim, s.key_dim);
        at = add_columns(at, gates, head * s.group, s.group);
        at = add_columns(at, qkv, 2 * s.n_heads * s.key_dim + (2 * head + is_right) * half, half);
    }
    return dc_weights_join(columns, tap->width, 1);
}

void dc_bind_scan(dc_binder *b, dc_tap *tap, const char *block)
{
    dc_scan_shape s = tap->scan.shape;
    dc_weights w =
        dc_bind_shape(b, block, "conv1d.weight", (int64_t[]){ n_channels(s), 1, s.n_taps }, 3);
    tap->weight = (dc_weights){ w.bytes, w.dtype, w.n * w.k, 1, .n_stride = 1, .k_stride = 1 };
    tap->scan.log_rates = dc_bind(b, block, "A_log", s.n_heads * s.group, 0, false);
    tap->scan.step_biases = dc_bind(b, block, "dt_bias", s.n_heads * s.group, 0, false);
}
