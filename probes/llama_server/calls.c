#include "probes/llama_server/calls.h"

#include <errno.h>

enum { MAX_CALLS = 16, FLASH_TILE_ROWS = 64 };

/* The ggml whose flash attention is known to switch kernels at FLASH_TILE_ROWS. */
static const char tested_ggml[] = "0.12.0";

static void add_shape(dc_call *call, const dc_tensor *t)
{
    size_t at = strlen(call->shapes);
    int rank = t->ne[3] > 1 ? 4 : t->ne[2] > 1 ? 3 : 2;
    at += sprintf(call->shapes + at, at ? ", [" : "[");
    while (rank--)
        at += sprintf(call->shapes + at, rank ? "%d, " : "%d]", (int)t->ne[rank]);
}

dc_call dc_call_of(const dc_recorder *r, const dc_node *node)
{
    const dc_tensor *t = node->tensor, *operands[] = { t->src[1], t->src[0], NULL };
    dc_call call = { r->stream.n_steps, node->kernel, dc_n_rows(operands[0]) };
    if (node->kernel >= DC_FLASH_ATTENTION) {
        dc_attention a = dc_attention_of(t);
        operands[0] = a.q;
        operands[1] = a.k;
        operands[2] = a.v;
        call.n_rows = a.q->ne[1];
    }
    add_shape(&call, operands[0]);
    add_shape(&call, operands[1]);
    if (operands[2]) add_shape(&call, operands[2]);
    void *backend = dc_host.ggml_backend_sched_get_tensor_backend(r->scheduler, t);
    snprintf(call.backend, sizeof call.backend, "%s",
             backend ? dc_host.ggml_backend_name(backend) : "unknown");
    snprintf(call.dtype, sizeof call.dtype, "%s", dc_host.ggml_type_name(operands[1]->type));
    return call;
}

static FILE *open_calls(const char *recording, const char *mode)
{
    char path[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s.calls", recording);
    return fopen(path, mode);
}

void dc_call_keep(dc_recorder *r, const dc_call *call)
{
    dc_stream_hold(&r->stream, sizeof *call);
    FILE *file = open_calls(r->wishes.path, r->n_calls++ ? "ae" : "we");
    bool is_written = file && fwrite(call, sizeof *call, 1, file) == 1;
    if ((file && fclose(file) != 0) || !is_written)
        dc_give_up("the probe cannot write beside its recording: %s", strerror(errno));
}

static int read_calls(dc_call *calls, const dc_side *side)
{
    FILE *file = open_calls(side->recording, "re");
    if (!file) return 0;
    int n = 0;
    for (dc_call c; n < MAX_CALLS && fread(&c, sizeof c, 1, file) == 1;) {
        c.backend[sizeof c.backend - 1] = c.dtype[sizeof c.dtype - 1] = 0;
        c.shapes[sizeof c.shapes - 1] = 0;
        if (c.step == side->step && c.kernel >= 0 && c.kernel < DC_N_KERNELS) calls[n++] = c;
    }
    fclose(file);
    return n;
}

static const char *rows(const dc_call *call)
{
    return call->n_rows == 1 ? "row" : "rows";
}

/* Leaves `out` alone if the calls show no more than their shapes. */
static void find_cause(char *out, size_t size, const dc_call *a, const dc_call *b,
                       const char *a_label, const char *b_label)
{
    if (a->kernel != b->kernel)
        snprintf(out, size, "llama.cpp uses %s in %s, and %s in %s", dc_kernel_names[a->kernel],
                 a_label, dc_kernel_names[b->kernel], b_label);
    else if (!dc_streq(a->dtype, b->dtype))
        snprintf(out, size, "%s reads %s in %s, and %s in %s", dc_kernel_names[a->kernel], a->dtype,
                 a_label, b->dtype, b_label);
    else if (!dc_streq(a->backend, b->backend))
        snprintf(out, size,
                 "llama.cpp gives %s to its %s back end for %d %s in %s, and to %s for %d %s in %s",
                 dc_kernel_names[a->kernel], a->backend, a->n_rows, rows(a), a_label, b->backend,
                 b->n_rows, rows(b), b_label);
    else if (a->kernel == DC_FLASH_ATTENTION && dc_streq(a->backend, "CPU") &&
             dc_streq(a->dtype, "f16") && dc_streq(dc_host.ggml_version(), tested_ggml) &&
             (a->n_rows < FLASH_TILE_ROWS) != (b->n_rows < FLASH_TILE_ROWS))
        snprintf(out, size,
                 "llama.cpp's flash attention sums in fp16 below %d rows and in fp32 from there on,"
                 " and has %d in %s and %d in %s",
                 FLASH_TILE_ROWS, a->n_rows, a_label, b->n_rows, b_label);
}

void dc_calls_explain(FILE *reply, const dc_side sides[2])
{
    dc_call first[MAX_CALLS], second[MAX_CALLS];
    int n = read_calls(first, &sides[0]), n_second = read_calls(second, &sides[1]), i = 0;
    if (!n || n != n_second) return;
    while (i < n - 1 && dc_streq(first[i].shapes, second[i].shapes) &&
           dc_streq(first[i].backend, second[i].backend))
        i++;
    const dc_call *a = &first[i], *b = &second[i];
    dc_put_string(reply, ", \"op\": ", dc_kernel_names[a->kernel]);
    dc_put_string(reply, ", \"dtype\": ", a->dtype);
    fprintf(reply, ", \"shapes\": [[%s], [%s]]", a->shapes, b->shapes);
    char cause[1024] = "";
    find_cause(cause, sizeof cause, a, b, sides[0].label, sides[1].label);
    if (*cause) dc_put_string(reply, ", \"cause\": ", cause);
}
