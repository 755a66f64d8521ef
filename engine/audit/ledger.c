#include "engine/audit/ledger.h"

const char *const dc_work_names[] = { "matmul", "attention", "other", NULL };

dc_work dc_work_of(dc_op op)
{
    return op == DC_OP_MATMUL      ? DC_WORK_MATMUL
           : op == DC_OP_ATTENTION ? DC_WORK_ATTENTION
                                   : DC_WORK_OTHER;
}

static bool precedes(const dc_ledger *ledger, dc_spot a, dc_spot b)
{
    if ((a.request == ledger->favourite) != (b.request == ledger->favourite))
        return a.request == ledger->favourite;
    if (a.tap != b.tap) return a.tap < b.tap;
    return a.step == b.step && a.request == b.request && a.position < b.position;
}

bool dc_ledger_convict(dc_ledger *ledger, dc_op op, const dc_violation *element)
{
    dc_violation *first = &ledger->violations[op];
    long n = first->n_elements + element->n_elements;
    bool is_first = !first->n_elements || precedes(ledger, element->spot, first->spot);
    if (is_first) *first = *element;
    first->n_elements = n;
    return is_first;
}

bool dc_ledger_admits(dc_ledger *ledger, dc_op op, dc_exact exact, float value)
{
    if (!isfinite(exact.value) || !isfinite(exact.bound)) return true;
    ledger->n_judged[dc_work_of(op)]++;
    if (!dc_exact_admits(exact, value)) return false;
    double error = fabs(value - exact.value);
    if (error > ledger->worst * exact.bound) ledger->worst = error / exact.bound;
    return true;
}
