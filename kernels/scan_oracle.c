#include "kernels/scan_oracle.h"

#include "base/mem.h"
#include "kernels/formats.h"

#include <string.h>

static const double U = 0x1p-24;
static const double FLOOR = 0x1p-120; /* covers what underflows, in an exponential too */

/* SiLU's slope is below 1.1, and it errs as dc_oracle_activate says. */
static dc_exact convolve(const dc_scan_head *h, const float *input, int channel, int position)
{
    int n = h->shape.n_taps;
    double sum = 0, sizes = 0;
    for (int age = DC_MIN(n - 1, position); age >= 0; age--) {
        sum += (double)h->convolution[(size_t)channel * n + n - 1 - age] *
               input[(position - age) * h->stride];
        sizes += fabs(sum);
    }
    double y = sum / (1 + exp(-sum));
    return (dc_exact){ y, 1.1 * U * sizes + 5 * U * fabs(y) + FLOOR * (1 + fabs(sum)) };
}

/* Returns the length of the error. Normalising divides that of its input by the length. */
static double unit_vector(double *out, const dc_scan_head *h, int side, int position)
{
    int n = h->shape.key_dim;
    double squares = 1e-6, errors = 0;
    for (int d = 0; d < n; d++) {
        dc_exact x = convolve(h, (side ? h->right : h->left) + d,
                              (side * h->shape.n_heads + h->head) * n + d, position);
        out[d] = x.value;
        squares += x.value * x.value;
        errors += x.bound * x.bound;
    }
    for (int d = 0; d < n; d++)
        out[d] /= sqrt(squares);
    return sqrt(errors) / fmax(sqrt(squares) - sqrt(errors), 1e-3) + (n / 2.0 + 5) * U;
}

/* Softplus errs by the roundings of its argument, of the exponential, of 1 + that, and of the log.
 */
static dc_exact log_decay_of(const dc_scan_head *h, int member, int position)
{
    int own = h->head * h->shape.group + member;
    double x =
        (double)h->left[position * h->stride + h->shape.key_dim + member] + h->step_biases[own];
    double softplus = fmax(x, 0) + log1p(exp(-fabs(x))), rate = exp((double)h->log_rates[own]);
    return (dc_exact){ -rate * softplus,
                       rate * U * (1 + (fabs(x) + 2) / (1 + exp(-x)) + 7 * softplus) };
}

/* Of the positions that may share a chunk with the latest, by position mod DC_SCAN_CHUNK. */
typedef double window[DC_SCAN_CHUNK];

/* What one position does to all columns of a value head. */
typedef struct {
    double q[DC_MAX_HEAD_DIM], k[DC_MAX_HEAD_DIM], q_error, k_error;
    dc_exact decay;
    double beta, log_decay;

    /* Only where there may be chunks: */
    int own;           /* its place in a window, or else -1 */
    window decays;     /* D, since each position */
    window errors[2];  /* the most that rounding adds to (q . k[t]) * D, and to (k . k[t]) * D */
    dc_dtype operands; /* to which q and its pairs are rounded */
} step;

typedef struct {
    double *elements;
    double error; /* the length of theirs */
    window deltas,
        lengths; /* the size of each delta, and the column's length once it had decayed */
} column;

/* (x . k) * exp(-exponent). */
static dc_exact pair_of(const double *x, const double *k, int n, double exponent)
{
    double dot = 0, sizes = 1; /* for what the vectors' own errors add to the partial sums */
    for (int d = 0; d < n; d++) {
        dot += x[d] * k[d];
        sizes += fabs(dot);
    }
    double decay = exp(-exponent);
    return (dc_exact){ dot * decay, U * (sizes + fabs(dot) * (4 + exponent)) * decay };
}

/* Returns the size of G in the longest chunk that can have this position. `keys` and `log_decays`
 * go by place in a window, and have this position's already. */
static double look_back(step *s, const double *keys, const double *log_decays, int n, int position)
{
    double exponent = 0;
    for (int t = position; t >= 0 && t > position - DC_SCAN_CHUNK; t--) {
        size_t at = t % DC_SCAN_CHUNK;
        s->decays[at] = exp(-exponent);
        dc_exact with_q = pair_of(s->q, keys + at * n, n, exponent);
        with_q.value = fabs(with_q.value) + dc_formats[s->operands].unit * s->decays[at];
        s->errors[0][at] = dc_oracle_round(with_q, s->operands).bound;
        s->errors[1][at] = pair_of(s->k, keys + at * n, n, exponent).bound;
        exponent -= log_decays[at];
    }
    return exponent;
}

/* What a chunk's roundings may add to those of the recurrence, wherever it began. */
typedef struct {
    double recalls[2]; /* to what q recalls, and to what k does */
    double state;
} chunk_errors;

/* From its own deltas, a chunk computes what the recurrence would, but as sums over its first state
 * and each delta since. A recall errs by the error of each pair, and by n + 3 roundings for the
 * first state and one for each partial sum, none of which is longer than the state then was. The
 * last state errs by the rounding of each delta's exponent, which every later position adds its log
 * decay to. */
static chunk_errors errors_in_chunk(const column *c, int n, const step *s)
{
    chunk_errors e = { { 0, 0 }, 0 };
    if (s->own < 0) return e;
    double longest = 0;
    for (int t = 0; t < DC_SCAN_CHUNK; t++) {
        longest = DC_MAX(longest, c->lengths[t] * s->decays[t]);
        e.recalls[0] += s->errors[0][t] * c->deltas[t];
        e.recalls[1] += t == s->own ? 0 : s->errors[1][t] * c->deltas[t];
        e.state += (t == s->own ? 4 : -s->log_decay * s->decays[t]) * U * c->deltas[t];
    }
    for (int i = 0; i < 2; i++)
        e.recalls[i] += (n + 3 + DC_SCAN_CHUNK) * U * longest;
    return e;
}

/* The rule multiplies a column by decay * (I - beta k k^T), which lengthens no vector, so an old
 * error only decays. Each position adds those of its own roundings and inputs, and 1% for the
 * products of two errors. */
static dc_exact advance(column *c, int n, const step *s, dc_exact v)
{
    double known = 0, sizes = 0, before = 0, after = 0, result = 0;
    for (int d = 0; d < n; d++) {
        before += c->elements[d] * c->elements[d];
        c->elements[d] *= s->decay.value;
        known += c->elements[d] * s->k[d];
        sizes += fabs(known);
    }
    before = sqrt(before) + c->error;
    double delta = (v.value - known) * s->beta, decayed = before * s->decay.value;
    if (s->own >= 0) {
        c->deltas[s->own] = fabs(delta);
        c->lengths[s->own] = decayed;
    }
    chunk_errors chunk = errors_in_chunk(c, n, s);
    double added = before * s->decay.bound + U * decayed + chunk.state +
                   s->beta * (v.bound + s->k_error * decayed + U * sizes + chunk.recalls[1]) +
                   fabs(delta) * (7 * U + s->k_error) + FLOOR * (1 + fabs(v.value - known));
    sizes = 0;
    for (int d = 0; d < n; d++) {
        c->elements[d] += s->k[d] * delta;
        after += c->elements[d] * c->elements[d];
        result += c->elements[d] * s->q[d];
        sizes += fabs(result);
    }
    c->error = c->error * s->decay.value + 1.01 * (added + U * sqrt(after));
    double error =
        c->error + s->q_error * sqrt(after) + U * (sizes + 2 * fabs(result)) + chunk.recalls[0];
    for (int d = 0; s->operands != DC_FP32 && d < n; d++)
        error +=
            fabs(c->elements[d]) * dc_oracle_round((dc_exact){ s->q[d], 0 }, s->operands).bound;
    return (dc_exact){ result / sqrt(n), 1.01 * error / sqrt(n) };
}

/* In a chunk, the rounding of the running sum G is one more error of the position's log decay. */
static void set_gates(step *s, const dc_scan_head *h, int member, int position, const double *keys,
                      double *log_decays)
{
    int n = h->shape.key_dim;
    dc_exact g = log_decay_of(h, member, position);
    if (s->own >= 0) {
        log_decays[s->own] = s->log_decay = g.value;
        g.bound += U * look_back(s, keys, log_decays, n, position);
    }
    s->decay =
        (dc_exact){ exp(g.value), exp(fmin(g.value + g.bound, 0)) * (g.bound + 2 * U) + FLOOR };
    s->beta = 1 / (1 + exp(-(double)h->right[position * h->stride + n + member]));
}

void dc_oracle_scan(dc_exact *out, const dc_scan_head *h, int first, int end)
{
    int n = h->shape.key_dim, group = h->shape.group, width = group * h->shape.value_dim;
    double *elements = dc_alloc((size_t)(width + DC_SCAN_CHUNK) * n, sizeof *elements),
           *keys = elements + (size_t)width * n;
    column *columns = dc_alloc(width, sizeof *columns);
    window *log_decays = dc_alloc(group, sizeof *log_decays);
    for (int j = 0; j < width; j++)
        columns[j].elements = elements + (size_t)j * n;
    for (int position = 0; position < end; position++) {
        step s = { .own = h->may_be_chunked ? position % DC_SCAN_CHUNK : -1 };
        if (h->may_be_chunked && !h->is_decoding && position >= first) s.operands = h->dtype;
        s.q_error = unit_vector(s.q, h, 0, position);
        s.k_error = unit_vector(s.k, h, 1, position);
        if (s.own >= 0) memcpy(keys + (size_t)s.own * n, s.k, n * sizeof *keys);
        for (int j = 0; j < width; j++) {
            int member = j / h->shape.value_dim;
            if (j % h->shape.value_dim == 0)
                set_gates(&s, h, member, position, keys, log_decays[member]);
            const float *input = (j < width / 2 ? h->left : h->right) + n + group + j % (width / 2);
            dc_exact v =
                convolve(h, input, 2 * h->shape.n_heads * n + h->head * width + j, position);
            dc_exact y = advance(&columns[j], n, &s, v);
            if (position >= first)
                out[(size_t)(position - first) * width + j] = dc_oracle_round(y, h->dtype);
        }
    }
    free(log_decays);
    free(columns);
    free(elements);
}
