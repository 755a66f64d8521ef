/* recompute.h: what one row of a tap should be: its op in fp64, from the op's own inputs, the
 * request and the graph, with the bound that rounding allows. docs/audit.md has the method. */
#ifndef DC_RECOMPUTE_H
#define DC_RECOMPUTE_H

#include "graph/generate.h"
#include "graph/shard.h"
#include "kernels/latent_oracle.h"
#include "kernels/scan_oracle.h"

/* One op, as some engine ran it. */
typedef struct {
    const dc_graph *graph;
    const dc_tap *tap;
    dc_plan plan;
    dc_dtype weights; /* to which the engine rounded those of the checkpoint */
    dc_dtype mixing;  /* in which experts' results are added */
    dc_span terms;    /* the columns of its input that a matmul sums */
    bool omits_bias;  /* as all ranks but one do before an all-reduce */
    bool is_own;      /* our engine runs it, so the plan is not a guess */
    double peak;      /* the largest size in the step's input, if that gives all rows a scale */
    dc_span experts;  /* whose results a `moe` adds, if its operands have `routing` */
} dc_call;

dc_call dc_call_of(const dc_graph *graph, int tap, dc_plan plan, dc_dtype weights);

/* What an audit knows of a request. All of it is borrowed. */
typedef struct {
    const dc_ints *tokens;
    int n_prompt;
    const dc_generate *generate; /* or NULL, and then only `logprob` of the sampler is judged */
    dc_ints forced;              /* if there are any, the output, whatever the model chooses */

    /* Appends the tokens' bytes. Without it, no stop string is judged. */
    void (*spell)(dc_text *out, const void *tokenizer, const int *tokens, int n);
    const void *tokenizer;
    const int *rope_table; /* the one of LongRoPE's to judge by, whatever the length; or NULL */
    bool is_decoding;      /* its rows are known to be no prefill */
} dc_request_facts;

typedef struct {
    const dc_request_facts *request;
    int position;
    const float *inputs[DC_MAX_INPUTS]; /* as the tap lists them */
    int next_token;                     /* the one that `logprob` is of */
    const float *routing;               /* where a rank adds only its own experts; or NULL */
} dc_operands;

/* False where an input is not finite, or names no expert or token: an earlier op is at fault. */
bool dc_operands_are_sound(const dc_call *call, const dc_operands *row);

/* The whole row, for every op but matmul and attention. Where several results are right, as for a
 * draw that falls between two tokens, and `result` is one of them, it gives that one. */
void dc_recompute_row(dc_exact *out, const dc_call *call, const dc_operands *row,
                      const float *result);

dc_exact dc_rope_frequency(const dc_rope *rope, int table, int pair); /* in radians a position */

/* A matmul goes element by element. Its weights are converted by column, and kept: all of them for
 * a small model, and otherwise the latest. Zeroed is empty; one serves one tap. */
typedef struct {
    int n_kept, *columns; /* 1 + the column in each place, or 0 */
    float *weights;       /* for each place, k weights and the bias */
} dc_columns;

/* Of one element. `weights` last until the next call. */
typedef struct {
    const float *x, *weights;
    float bias;
} dc_factors;

void dc_columns_release(dc_columns *columns);
dc_factors dc_factors_of(dc_columns *kept, const dc_call *call, const dc_operands *row, int column);

/* One query head. `keys` and `values` are its KV head's, [position][head_dim], from position 0. Its
 * sink, if it has one, is kept in `*sink`. */
dc_head dc_head_of(const dc_call *call, const dc_operands *row, int head, const float *keys,
                   const float *values, float *sink);

/* One head of a scan at positions [first, end), from its two places in the cache, laid out as
 * above. The caller frees it. Unless its plan is DC_CHUNKED, no chunk may have built its state. */
dc_exact *dc_recompute_scan(const dc_call *call, const dc_request_facts *request, int head,
                            const float *left, const float *right, int first, int end);

#endif
