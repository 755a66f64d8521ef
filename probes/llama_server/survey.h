/* survey.h: reads a micro-batch's graph before it runs. Finds its inputs, the nodes that are taps,
 * and the kernels whose bits may depend on the batch. */
#ifndef DC_LLAMA_SURVEY_H
#define DC_LLAMA_SURVEY_H

#include "probes/llama_server/host.h"

typedef enum {
    DC_MUL_MAT,
    DC_MUL_MAT_ID,
    DC_FLASH_ATTENTION,
    DC_ATTENTION,
    DC_N_KERNELS
} dc_kernel;

extern const char *const dc_kernel_names[DC_N_KERNELS];

/* What a node is to a kernel. Attention without flash is three nodes, after two writes to the
 * cache, and each must be read before its memory is used again. */
typedef enum { DC_NO_PART, DC_NEW_KEYS, DC_NEW_VALUES, DC_SCORES, DC_SOFTMAX, DC_RESULT } dc_part;

typedef struct {
    dc_tensor *tensor;
    int tap, next_tap; /* that it is, and the first from here on; or -1 */
    dc_part part;
    int result;         /* with a part: the node that has the kernel's result */
    dc_kernel kernel;   /* of a result */
    const char *opaque; /* why it can be neither pinned nor judged, or NULL */
} dc_node;

typedef struct {
    int layer; /* or -1 */
    const char *name;
    int node, width;
    bool is_rotated; /* Q or K, whose columns a converter may have permuted */
} dc_tap;

typedef struct {
    DC_LIST(dc_node) nodes;
    DC_LIST(dc_tap) taps;
    const dc_tensor *tokens;
    const dc_tensor *positions, *cells; /* of each row, or NULL */
    int cells_per_sequence;             /* or 0 if the sequences share a cache */
    int rope_head_size;
} dc_survey;

/* The operands of an attention kernel. `q` is [head size, rows, heads, streams], and `k` and `v`
 * are alike with cells for rows; without flash, `v` is transposed. */
typedef struct {
    const dc_tensor *q, *k, *v, *mask;
    const dc_tensor *softmax; /* the node with the scale */
    bool is_flash;
    int key_width, value_width; /* of a position, over all heads */
} dc_attention;

/* False for a graph that takes no tokens, such as the one that shifts the cache. */
bool dc_survey_graph(dc_survey *s, void *graph);

/* A kernel may run before one tap and feed a later one, as a gate does. This makes all nodes opaque
 * that take from an opaque one, up to each tap. It is too slow for every step. */
void dc_survey_spread_opaque(dc_survey *s);

dc_attention dc_attention_of(const dc_tensor *result);

#endif
