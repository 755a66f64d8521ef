#include "audit/stats.h"

const char *const dc_work_names[] = { "matmul", "attention", "other", NULL };

dc_work dc_work_of(dc_op op)
{
    return op == DC_OP_MATMUL                          ? DC_WORK_MATMUL
           : op == DC_OP_ATTENTION || op == DC_OP_SCAN ? DC_WORK_ATTENTION
                                                       : DC_WORK_OTHER;
}

static bool precedes(const dc_audit_stats *stats, dc_row_id a, dc_row_id b)
{
    if ((a.request == stats->favourite) != (b.request == stats->favourite))
        return a.request == stats->favourite;
    if (a.tap != b.tap) return a.tap < b.tap;
    return a.step == b.step && a.request == b.request && a.position < b.position;
}

bool dc_audit_record_violation(dc_audit_stats *stats, dc_op op, const dc_violation *violation)
{
    dc_violation *first = &stats->violations[op];
    long n = first->n_elements + violation->n_elements;
    bool is_first = !first->n_elements || precedes(stats, violation->at, first->at);
    if (is_first) *first = *violation;
    first->n_elements = n;
    return is_first;
}

bool dc_audit_admits(dc_audit_stats *stats, dc_op op, dc_exact exact, float value)
{
    if (!isfinite(exact.value) || !isfinite(exact.bound)) return true;
    stats->n_judged[dc_work_of(op)]++;
    stats->squared_bounds += exact.bound * exact.bound;
    stats->squared_values += exact.value * exact.value;
    if (!dc_exact_admits(exact, value)) return false;
    double error = fabs(value - exact.value);
    if (error > stats->worst * exact.bound) stats->worst = error / exact.bound;
    return true;
}

double dc_audit_width(const dc_audit_stats *stats)
{
    return stats->squared_values > 0 ? sqrt(stats->squared_bounds / stats->squared_values) : 0;
}
