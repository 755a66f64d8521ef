/* check.h: one table of op calls with awkward shapes, which any device can be put through. Each
 * result must have the scalar reference's bits and lie within the oracle's bound. */
#ifndef DC_CHECK_H
#define DC_CHECK_H

#include "kernels/collectives.h"

typedef struct dc_trial dc_trial;

typedef struct {
    const char *op, *name;
    void (*run)(dc_trial *trial, const int *shape);
    int shape[9];
    unsigned flags;
} dc_case;

enum {
    DC_CASE_QUICK = 1,   /* part of the short form, which reaches every kernel */
    DC_CASE_EXTREME = 2, /* inputs hold NaNs, infinities and subnormals; only bits are compared */
    DC_CASE_TINY = 4,    /* inputs are so small that products are subnormal */
    DC_CASE_VENDOR = 8,  /* for a device whose vendor library is open; only the bound applies */
    DC_CASE_MMA = 16,    /* on the tensor cores of each family that the device has */
    DC_CASE_SPREAD = 32, /* the inputs' sizes are spread over 24 binades, into fp16's subnormals */
};

extern const dc_case dc_cases[];
extern const int dc_n_cases;

/* Tensor cores take no fp32, and a GPU's may be of no family that we know. */
bool dc_case_applies(const dc_case *c, const dc_device *device, dc_dtype dtype);

/* For a case that applies. The error names the case, the element and both values. */
dc_status dc_check_case(dc_device *device, const dc_case *c, dc_dtype dtype, dc_error *err);

/* The short form, for the kernels that a run with these numerics may use. */
dc_status dc_check_briefly(dc_device *device, dc_numerics numerics, bool with_vendor,
                           dc_error *err);

dc_status dc_check_collectives(dc_comm *comm, dc_dtype dtype, dc_error *err);

#endif
