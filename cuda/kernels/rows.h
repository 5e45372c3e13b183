/* rows.h - work on each row by itself. */
#pragma once

#include "launch.h"

struct embed_args {
    const struct row_plan *rows;
    const uint32_t *chosen; /* the previous step's picks */
    const void *table;      /* [n_tokens][dim] */
    const double *frequencies;
    uint32_t n_rows, dim, n_pairs;
    uint32_t first_token, n_tokens; /* other tokens are another rank's, and give zeros */
    float scale, magnitude;
    uint32_t *tokens; /* out: [n_rows] ids */
    float *residual;  /* out: [n_rows][dim] */
    float2 *angles;   /* out: [n_rows][2][n_pairs] cosine and sine, at position and at sink_position */
};

LAUNCHER launch_embed(const struct launch *on, const struct embed_args *args);

/* out[r][j] = in[r][order[j]] */
LAUNCHER launch_reorder(const struct launch *on, const void *in, const uint32_t *order, uint32_t n_rows,
                        uint32_t width, void *out);

/* out[r][i] = silu(gate) * up, where in[r] + bias is `width` gates, then `width` ups. The bias may be NULL.
 */
LAUNCHER launch_gate(const struct launch *on, const void *in, const float *bias, uint32_t n_rows,
                     uint32_t width, void *out);

/* x[r * stride + i] += bias[i] * scale */
LAUNCHER launch_add_bias(const struct launch *on, void *x, enum dtype dtype, const float *bias, float scale,
                         uint32_t n_rows, uint32_t width, uint32_t stride);
