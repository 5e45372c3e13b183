/* program.h - a model's forward pass, as a flat list of coarse ops.
 *
 * A model emits this once, at load, and every back end runs the same list. An
 * op is as coarse as the largest fusion worth having, so a back end splits ops
 * into kernels and never searches for things to join. A Llama layer is LINEAR,
 * ATTEND, PROJECT, GATED, PROJECT.
 *
 * The residual, all sums, softmax and logits are f32. Matrices, the other
 * buffers and the KV cache may be rounded to the back end's dtype.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "compute/tensor.h"

/* Activations: each holds one row for each of a step's tokens. */
enum buffer {
    BUFFER_RESIDUAL,
    BUFFER_QKV,      /* all query heads, then the key heads, then the value heads */
    BUFFER_ATTENDED, /* n_heads * head_dim */
    BUFFER_FFN,
    BUFFER_UNGATED,   /* all gates, then all ups; only where OP_ACTIVATE needs it */
    BUFFER_INNER,     /* a Mamba mixer's input projection: struct recurrence says what lies where */
    BUFFER_CONVOLVED, /* x; in Mamba-2 followed by B and C, each [n_groups][n_state] */
    BUFFER_SELECTION, /* Mamba-1's [dt_rank], B and C */
    BUFFER_SCANNED,   /* n_inner */
    BUFFER_NORMED,    /* of OP_NORM */
    BUFFER_GATHERED,  /* of OP_GATHER; as wide as the widest */
    N_BUFFERS,
};

/* Below, x is a row of `in`, replaced by x / sqrt(mean(x^2) + norm_epsilon) * norm if the op has a norm.
 * An op has a norm when it reads the residual, and Mamba-2's PROJECT has one for each of its n_groups runs.
 */
enum op_kind {
    OP_EMBED,   /* residual = matrix[token] * scale */
    OP_LINEAR,  /* out = matrix x + bias, from column first_output on */
    OP_ATTEND,  /* q/k norm, RoPE, the KV write, then causal attention with scores q.k * scale */
    OP_GATED,   /* [gate; up] = matrix x + bias; out = silu(gate) * up */
    OP_PROJECT, /* residual += (matrix x + bias) * scale */
    OP_CONV, /* out[t][c] = bias[c] + sum over j of taps[c][j] * in[t - (conv_width - 1) + j][c]; then SiLU */
    OP_SCAN, /* the selective scan of struct recurrence, from BUFFER_CONVOLVED to BUFFER_SCANNED */
    OP_HEAD, /* logits = matrix x * scale, for picked rows only; the last op */
    OP_ACTIVATE, /* out = silu(gate) * up, after a LINEAR for each where they cannot be one matrix */

    /* Only in a rank's share of a program. */
    OP_SUM,    /* out = the sum of every rank's `out` */
    OP_GATHER, /* out = the first n_gathered values of every rank's `in`, side by side */
    OP_NORM,   /* Mamba-2's norm by itself, over runs that may reach across ranks */
};

/* Weights point into program.weights, and are NULL where the op has none. Tied weights are the same one. */
struct op {
    enum op_kind kind;
    enum buffer in, out;
    const struct weight *norm, *matrix, *bias;
    float scale;
    uint32_t first_output; /* of an OP_LINEAR that fills part of `out`; it and the width are multiples of 8 */

    /* OP_ATTEND only. */
    const struct weight *q_norm, *k_norm; /* RMS norms over each head, before RoPE */
    uint32_t kv_layer;                    /* which of a page's layers is this op's */
    uint32_t window;                      /* position t sees keys above t - window only; 0 for all */
    bool rotates;                         /* whether RoPE applies */

    /* OP_CONV and OP_SCAN only. These weights are vectors, so they stay in f32. */
    uint32_t state_layer;       /* which of a slot's layers is this op's */
    const struct weight *taps;  /* [n_conv][conv_width] */
    const struct weight *a_log; /* Mamba-1: [n_inner][n_state]; Mamba-2: one for each head */
    const struct weight *skip;  /* D: one for each channel in Mamba-1, for each head in Mamba-2 */

    bool overwrites;     /* an OP_PROJECT that drops the residual, which another rank brings to the sum */
    uint32_t n_gathered; /* OP_GATHER only */
};

/* Pair i of a head is its values i and i + n_pairs. It turns by position * frequencies[i], an angle taken in
 * f64, and is multiplied by `magnitude`. Values from 2 * n_pairs on pass unchanged. */
struct rope {
    uint32_t n_pairs;
    const double *frequencies;
    float magnitude;
};

enum { MAX_CONV_WIDTH = 4 };

/* A Mamba mixer. Channel c has n_state values of state h, and at each token, with A = -exp(a_log):
 *
 *   dt = clamp(softplus(raw dt + the op's bias), dt_min, dt_max)
 *   h  = h * exp(dt * A) + dt * x[c] * B
 *   out[c] = (h . C + skip * x[c]) * silu(z[c])
 *
 * Mamba-1 (head_dim 0) takes B and C from BUFFER_SELECTION, and raw dt is the op's matrix times that buffer's
 * first dt_rank values. In Mamba-2 the head_dim channels of a head share dt, A and skip, raw dt is in
 * BUFFER_INNER, and the heads of a group share B and C. A layer's state is the convolution's last
 * conv_width - 1 inputs and h, in f32. After a scan, only its `out` is defined: it may change
 * BUFFER_SELECTION. */
struct recurrence {
    uint32_t n_layers; /* 0 for a model without state */
    uint32_t n_inner, n_state, head_dim, n_groups, dt_rank;
    uint32_t n_conv, conv_width;               /* channels, and 2 to 4 taps */
    uint32_t z_column, conv_column, dt_column; /* where these start in BUFFER_INNER */
    bool conv_activates;                       /* whether the convolution ends in SiLU */
    bool norms_selection; /* Falcon-Mamba: dt_rank values, B and C each get an RMS norm without a gain */
    float selection_epsilon, dt_min, dt_max;
};

/* What makes a program one rank's share of a model. Its sizes are then the share's, except for n_vocab. The
 * embedding and the head hold tokens from first_token on: OP_EMBED gives zeros for others, and OP_HEAD
 * gathers the logits of all ranks. All is zero in a whole model. */
struct share {
    uint32_t rank, n_ranks;
    uint32_t first_token;
    uint32_t n_norm_runs; /* the whole model's recurrence.n_groups */
};

struct program {
    uint32_t n_ops, n_weights;
    const struct op *ops;
    const struct weight *weights;

    uint32_t widths[N_BUFFERS];
    uint32_t n_vocab;
    float norm_epsilon;

    uint32_t n_kv_layers, n_heads, n_kv_heads, head_dim;
    struct rope rope;
    struct recurrence recurrence;
    struct share share;
};

/* The size of a pass, for stating what it must cost. */
struct workload {
    uint64_t n_rows, n_picks;
    uint64_t n_sequences; /* each reads its recurrent state and writes the next */
    uint64_t n_keys;      /* cached and new tokens, summed over sequences */
    uint64_t n_scores;    /* query-key pairs of one head, summed over rows */
    bool kv_int8;
};

struct cost {
    uint64_t bytes; /* the weights and KV that must be read, and the state that must be read and written */
    uint64_t flops;
};

struct cost op_cost(const struct program *program, const struct op *op, enum dtype dtype,
                    const struct workload *work);
struct cost program_cost(const struct program *program, enum dtype dtype, const struct workload *work);

const char *op_name(enum op_kind kind);

/* Matrices in `dtype`, vectors in f32. */
static inline enum dtype weight_dtype(const struct weight *weight, enum dtype dtype)
{
    return weight->n_rows == 1 ? DTYPE_F32 : dtype;
}

uint64_t weight_bytes(const struct weight *weight, enum dtype dtype);

/* One head's key, or its value, for one token. Codes come with an f16 scale and offset. */
static inline uint64_t kv_head_bytes(const struct program *program, enum dtype dtype, bool int8)
{
    return int8 ? program->head_dim + 2 * sizeof(uint16_t) : program->head_dim * dtype_bytes(dtype);
}

/* Keys and values of one token, over all layers. */
uint64_t program_kv_token_bytes(const struct program *program, enum dtype dtype, bool int8);

/* Values of one layer's state: the convolution's past inputs, and the scan's h. */
static inline uint64_t recurrence_conv_values(const struct recurrence *recurrence)
{
    return (uint64_t)recurrence->n_conv * (recurrence->conv_width - 1);
}

static inline uint64_t recurrence_scan_values(const struct recurrence *recurrence)
{
    return (uint64_t)recurrence->n_inner * recurrence->n_state;
}

/* Recurrent state of one sequence, over all layers. */
uint64_t program_state_bytes(const struct program *program);
