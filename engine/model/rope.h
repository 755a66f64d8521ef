/* rope.h: the angles of rotary position embeddings. */
#ifndef DC_ROPE_H
#define DC_ROPE_H

typedef enum { DC_ROPE_PLAIN, DC_ROPE_LINEAR, DC_ROPE_LLAMA3 } dc_rope_scaling;

typedef struct {
    int n_pairs; /* in a head; 0 without RoPE */
    double theta;
    dc_rope_scaling scaling;
    double factor;
    double low_factor, high_factor, original_context; /* llama3 */
} dc_rope;

/* [n_positions][n_pairs cosines, then n_pairs sines]. The caller frees it. */
float *dc_rope_table(const dc_rope *rope, int n_positions);

#endif
