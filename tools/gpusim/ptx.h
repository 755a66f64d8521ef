/* ptx.h: a kernel, parsed into the form that the interpreter runs. */
#ifndef GPUSIM_PTX_H
#define GPUSIM_PTX_H

#include "base/mem.h"
#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>

enum { WARP = 32, MAX_OPERANDS = 10 };

/* One register of a whole warp. A value narrower than 64 bits lives in `low`, and a predicate is a
 * mask of lanes in low[0]. */
typedef struct {
    _Alignas(64) uint32_t low[WARP];
    uint32_t high[WARP];
} lanes;

/* The special registers come first in a warp's file, as x, y and z each. */
enum { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, SINK = 12, N_SPECIAL_REGISTERS };

typedef struct {
    int row;               /* in the warp's register file */
    const lanes *constant; /* if set, this instead */
    bool is_predicate;
} operand;

typedef struct {
    int bits;  /* 1 for a predicate */
    char kind; /* 'b', 'u', 's', 'f' or 'p' */
} ptx_type;

typedef enum { GLOBAL, SHARED, PARAM } state_space;

typedef struct warp warp;
typedef struct instruction instruction;
typedef void handler(warp *w, const instruction *in);

struct instruction {
    handler *run;
    operand to[4], from[MAX_OPERANDS]; /* an address is from[0], and its offset is `offset` */
    int n_to, n_from;
    int64_t offset;
    int guard; /* a predicate's row, or -1 */
    bool guard_negated;
    int target; /* of a branch */
    ptx_type type, source_type;
    state_space space;
    int accepted; /* of a comparison: bits for less, equal, greater and unordered */
    const char *spelling;
    int line;
};

/* Shared variable v has the addresses from (v + 1) << SHARED_SHIFT on, so that an overrun of one
 * never lands in another. Dynamic shared memory counts as a variable that comes after all others.
 */
enum { SHARED_SHIFT = 20, DYNAMIC_VARIABLE = 1023 };

typedef struct {
    uint32_t first_word, size;
} shared_variable;

typedef struct {
    char *name;
    const char *text; /* from its name on; borrowed */
    int first_line;
    const char
        *module; /* all the text, which starts with the shared variables of several kernels */

    /* Once it is parsed: */
    DC_LIST(instruction) code;
    DC_LIST(lanes *) constants;
    DC_LIST(shared_variable) shared; /* the static ones */
    int n_registers, n_shared_words, max_threads;
    size_t param_size;
    bool has_float_atomics;
} kernel;

typedef DC_LIST(kernel) kernels;

/* Lists the entries of a module, whose text must outlive them. */
dc_status ptx_find_kernels(kernels *out, const char *text, dc_error *err);
dc_status ptx_parse(kernel *k, dc_error *err); /* does nothing the second time */
void ptx_release(kernels *list);

/* Sets what follows from an opcode's spelling; false if the table lacks it. */
bool ptx_decode(instruction *in, const char *spelling);

#endif
