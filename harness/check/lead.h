/* lead.h: a finding with what is needed to look into it, while its group's runs are at hand. */
#ifndef DC_LEAD_H
#define DC_LEAD_H

#include "harness/check/session.h"

typedef struct {
    json_t *finding; /* owned */
    dc_run *runs[2]; /* runs[0] is NULL for what is wrong within one output */
    int passes[2], prompts[2];
    dc_site site;     /* its tap is -1 if no row is known */
    dc_cell cells[2]; /* there */
    dc_text exhibit;  /* the guilty op's tensors as a safetensors file, once they are known */
} dc_lead;

typedef DC_LIST(dc_lead) dc_leads;

static inline dc_output dc_lead_output(const dc_lead *lead, int side)
{
    return (dc_output){ lead->runs[side], lead->passes[side], lead->prompts[side] };
}

#endif
