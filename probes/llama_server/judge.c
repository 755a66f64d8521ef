#include "probes/llama_server/judge.h"

#include "probes/llama_server/calls.h"
#include "probes/llama_server/reference.h"

#include <float.h>
#include <math.h>

bool dc_judge_wants(const dc_recorder *r, const dc_node *node)
{
    if (node->part == DC_NO_PART) return false;
    const dc_node *result = &r->survey.nodes.at[node->result];
    return result->next_tap >= 0 &&
           (r->wishes.pins[result->kernel] || result->next_tap == r->focus);
}

static void note_opaque(dc_recorder *r, int tap, const char *what)
{
    if (!r->taps.at[tap].opaque) r->taps.at[tap].opaque = what;
}

int dc_judge_begin_step(dc_recorder *r)
{
    if (r->survey.nodes.n != r->n_nodes) dc_survey_spread_opaque(&r->survey);
    r->n_nodes = r->survey.nodes.n;
    int n_floats = 0;
    for (int i = 0; i < r->survey.nodes.n; i++) {
        const dc_node *node = &r->survey.nodes.at[i];
        if (node->opaque && node->next_tap >= 0) note_opaque(r, node->next_tap, node->opaque);
        if (node->part == DC_RESULT && node->kernel >= DC_FLASH_ATTENTION &&
            dc_judge_wants(r, node))
            n_floats += dc_attention_mirror_floats(node->tensor);
    }
    if (r->sequences.n_slots && n_floats != r->n_mirrored)
        dc_give_up("this model's graph has other attention in each step; " DC_TESTED);
    r->n_mirrored = 0;
    return n_floats;
}

static bool is_on_cpu(const dc_call *call)
{
    return dc_is_among(call->backend, "CPU BLAS");
}

static bool uses_fp16(const dc_node *node, const dc_call *call)
{
    return dc_streq(call->dtype, "f16") ||
           (node->kernel >= DC_FLASH_ATTENTION &&
            dc_is_type(dc_attention_of(node->tensor).v->type, "f16"));
}

static const char *why_unbounded(const dc_node *node, const dc_call *call)
{
    if (!is_on_cpu(call)) return "the probe knows how kernels round only on the CPU";
    if (dc_host.sums_in_fp16 && uses_fp16(node, call))
        return "this build of llama.cpp sums in fp16, which has no useful bound";
    return NULL;
}

/* A stretch of a kernel's result that belongs to one of the step's rows. */
typedef struct {
    const dc_row *row;
    size_t start, n;
} stretch;

/* The error and the bound are reported as shares of the stretch's RMS. */
static void record_violation(dc_recorder *r, const dc_node *node, const dc_call *call, stretch at,
                             double error, double bound, const char *more_fields)
{
    if (*r->verdict.violation) return;
    double squares = 0;
    for (size_t i = at.start; i < at.start + at.n; i++)
        squares += (double)r->scratch.exact[i] * r->scratch.exact[i];
    double size = fmax(sqrt(squares / at.n), FLT_MIN);
    snprintf(r->verdict.violation, sizeof r->verdict.violation,
             "{\"op\": \"%s\", \"shapes\": [%s], \"error\": %g, \"bound\": %g, "
             "\"tap\": %d, \"request\": %d, \"position\": %d%s}",
             dc_kernel_names[node->kernel], call->shapes, fmin(error / size, 1e30),
             fmin(bound / size, 1e30), node->next_tap, at.row->record.request,
             at.row->record.position, more_fields);
}

/* A row that read `foreign` cells is convicted for any error at all. */
static void judge_stretch(dc_recorder *r, const dc_node *node, const dc_call *call, stretch at,
                          const char *foreign)
{
    const dc_scratch *s = &r->scratch;
    double worst = 0, error = 0, bound = 0;
    for (size_t i = at.start; i < at.start + at.n; i++) {
        if (s->got[i] == s->exact[i]) continue;
        if (!isfinite(s->exact[i]) || !isfinite(s->bound[i])) {
            r->verdict.unjudged = "a kernel's inputs are not finite";
            continue;
        }
        if (!isfinite(s->got[i]) && uses_fp16(node, call)) {
            r->verdict.unjudged = "a kernel may have overflowed in fp16, which is no rounding";
            continue;
        }
        double gap = isfinite(s->got[i]) ? fabs((double)s->got[i] - s->exact[i]) : INFINITY;
        double allowed = s->bound[i] + DC_FP32_UNIT * fabsf(s->exact[i]) + FLT_MIN;
        if (gap <= worst * allowed) continue;
        worst = gap / allowed;
        error = gap;
        bound = allowed;
    }
    if (worst > (*foreign ? 0 : 1))
        record_violation(r, node, call, at, error, worst > 1 ? bound : 0, foreign);
    else
        r->verdict.worst = fmax(r->verdict.worst, worst);
}

static void examine_matmul(dc_recorder *r, const dc_node *node, const dc_call *call, bool judges)
{
    const dc_tensor *t = node->tensor;
    dc_reference_matmul(r, node);
    int64_t n = node->kernel == DC_MUL_MAT_ID ? t->ne[2] : dc_n_rows(t);
    size_t width = dc_n_elements(t) / n;
    for (int64_t i = 0; judges && i < n; i++)
        judge_stretch(r, node, call, (stretch){ dc_recorder_row(r, i, n), i * width, width }, "");
}

static void examine_attention(dc_recorder *r, const dc_node *node, const dc_call *call, bool judges)
{
    const dc_tensor *t = node->tensor;

    const char *opaque = dc_reference_attention(r, node, is_on_cpu(call));
    if (opaque) note_opaque(r, node->next_tap, opaque);
    for (int i = 0; i < r->rows.n; i++) {
        const dc_row *row = &r->rows.at[i];
        char foreign[192] = "";
        if (row->reads_other_cells)
            snprintf(foreign, sizeof foreign,
                     ", \"cause\": \"the %d cells of the KV cache that this row reads are not the "
                     "%d that its request wrote\"",
                     row->n_cells_read, row->record.position + 1);
        for (int head = 0; (judges || *foreign) && head < dc_n_rows(t) / r->rows.n; head++) {
            stretch at = { row, dc_attention_offset(t, i, head), t->ne[0] };
            judge_stretch(r, node, call, at, foreign);
        }
    }
}

void dc_judge_visit(dc_recorder *r, const dc_node *node)
{
    bool is_attention = r->survey.nodes.at[node->result].kernel >= DC_FLASH_ATTENTION;
    if (is_attention) dc_attention_collect(r, node);
    if (node->part != DC_RESULT) return;

    dc_scratch *s = &r->scratch;
    size_t size = dc_n_elements(node->tensor) * sizeof(float);
    dc_read(&s->got, &s->bytes, node->tensor);
    s->exact = dc_grow(s->exact, size);
    s->bound = dc_grow(s->bound, size);
    dc_call call = dc_call_of(r, node);
    const char *unbounded = why_unbounded(node, &call);
    if (unbounded) r->verdict.unjudged = unbounded;
    r->verdict.n_judged += !unbounded;
    (is_attention ? examine_attention : examine_matmul)(r, node, &call, !unbounded);

    if (node->next_tap == r->focus) dc_call_keep(r, &call);
    if (!r->wishes.pins[node->kernel]) return;
    dc_host.ggml_backend_tensor_set(node->tensor, s->exact, 0, size);
    r->verdict.has_pinned[node->kernel] = true;
    r->verdict.is_inexact |= !is_on_cpu(&call); /* a GPU's other ops may vary too */
}

void dc_judge_report(const dc_recorder *r, FILE *reply)
{
    const dc_verdict *v = &r->verdict;
    fputs(", \"pin\": [", reply);
    for (int kernel = 0, n = 0; kernel < DC_N_KERNELS; kernel++)
        if (v->has_pinned[kernel]) dc_put_string(reply, n++ ? ", " : "", dc_kernel_names[kernel]);
    fprintf(reply, "], \"exact\": %s, \"opaque\": {", v->is_inexact ? "false" : "true");
    for (int i = 0, n = 0; i < r->taps.n; i++) {
        if (!r->taps.at[i].opaque) continue;
        dc_put_string(reply, n++ ? ", " : "", r->taps.at[i].name);
        dc_put_string(reply, ": ", r->taps.at[i].opaque);
    }
    fprintf(reply, "}, \"isolation\": {\"judged\": %d, \"worst\": %g", v->n_judged, v->worst);
    char unjudged[256];
    const char *in_focus = r->focus < 0 ? NULL : r->taps.at[r->focus].opaque;
    if (in_focus) snprintf(unjudged, sizeof unjudged, "the probe cannot judge %s", in_focus);
    if (in_focus || v->unjudged)
        dc_put_string(reply, ", \"unjudged\": ", in_focus ? unjudged : v->unjudged);
    if (*v->violation) fprintf(reply, ", \"violation\": %s", v->violation);
    fputc('}', reply);
}
