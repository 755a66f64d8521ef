#include "kernels/scan_oracle.h"

#include "base/mem.h"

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
static dc_exact decay_of(const dc_scan_head *h, int member, int position)
{
    int own = h->head * h->shape.group + member;
    double x =
        (double)h->left[position * h->stride + h->shape.key_dim + member] + h->step_biases[own];
    double softplus = fmax(x, 0) + log1p(exp(-fabs(x))), rate = exp((double)h->log_rates[own]);
    double error = rate * U * (1 + (fabs(x) + 2) / (1 + exp(-x)) + 7 * softplus);
    double decay = exp(-rate * softplus);
    return (dc_exact){ decay, exp(fmin(error - rate * softplus, 0)) * (error + 2 * U) + FLOOR };
}

/* What one position does to all columns. */
typedef struct {
    double q[DC_MAX_HEAD_DIM], k[DC_MAX_HEAD_DIM], q_error, k_error;
    dc_exact decay;
    double beta;
} step;

/* `column` has n elements, and then the length of their error. The rule multiplies a column by
 * decay * (I - beta k k^T), which lengthens no vector, so an old error only decays. Each position
 * adds those of its own roundings and inputs, and 1% for the products of two errors. */
static dc_exact advance(double *column, int n, const step *s, dc_exact v)
{
    double known = 0, sizes = 0, before = 0, after = 0, result = 0;
    for (int d = 0; d < n; d++) {
        before += column[d] * column[d];
        column[d] *= s->decay.value;
        known += column[d] * s->k[d];
        sizes += fabs(known);
    }
    before = sqrt(before) + column[n];
    double delta = (v.value - known) * s->beta, decayed = before * s->decay.value;
    double added = before * s->decay.bound + U * decayed +
                   s->beta * (v.bound + s->k_error * decayed + U * sizes) +
                   fabs(delta) * (7 * U + s->k_error) + FLOOR * (1 + fabs(v.value - known));
    sizes = 0;
    for (int d = 0; d < n; d++) {
        column[d] += s->k[d] * delta;
        after += column[d] * column[d];
        result += column[d] * s->q[d];
        sizes += fabs(result);
    }
    column[n] = column[n] * s->decay.value + 1.01 * (added + U * sqrt(after));
    double error = column[n] + s->q_error * sqrt(after) + U * (sizes + 2 * fabs(result));
    return (dc_exact){ result / sqrt(n), 1.01 * error / sqrt(n) };
}

void dc_oracle_scan(dc_exact *out, const dc_scan_head *h, int first, int end)
{
    int n = h->shape.key_dim, group = h->shape.group, width = group * h->shape.value_dim;
    double *columns = dc_alloc((size_t)width * (n + 1), sizeof *columns);
    for (int position = 0; position < end; position++) {
        step s = { .beta = 0 };
        s.q_error = unit_vector(s.q, h, 0, position);
        s.k_error = unit_vector(s.k, h, 1, position);
        for (int j = 0; j < width; j++) {
            int member = j / h->shape.value_dim;
            if (j % h->shape.value_dim == 0) {
                s.decay = decay_of(h, member, position);
                s.beta = 1 / (1 + exp(-(double)h->right[position * h->stride + n + member]));
            }
            const float *input = (j < width / 2 ? h->left : h->right) + n + group + j % (width / 2);
            dc_exact v =
                convolve(h, input, 2 * h->shape.n_heads * n + h->head * width + j, position);
            dc_exact y = advance(columns + (size_t)j * (n + 1), n, &s, v);
            if (position >= first)
                out[(size_t)(position - first) * width + j] = dc_oracle_round(y, h->dtype);
        }
    }
    free(columns);
}
