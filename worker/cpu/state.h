/* state.h - what the parts of the CPU back end share, and the ops that they run on it.
 *
 * Each op is a job or two for the team, and is complete when it returns.
 */
#pragma once

#include "compute/backend.h"
#include "cpu/kernels.h"
#include "cpu/select.h"
#include "cpu/team.h"
#include "cpu/weights.h"

enum { MAX_STEPS_IN_FLIGHT = 2 };

/* One member's own arrays. */
struct scratch {
    float *rows;                  /* [MAX_TILE][as wide as any buffer] */
    float *head;                  /* [head_dim] */
    float *queries;               /* [head_dim][MAX_TILE] */
    float *blended;               /* [strips of head_dim][MAX_TILE][STRIP] */
    float *decay;                 /* [n_state][STRIP] */
    float *scores, *odds;         /* [n_vocab] */
    struct candidate *candidates; /* [n_vocab] */
};

struct results {
    struct pick_result *picks;
    struct ranked_token *ranked;
};

struct backend {
    const struct program *program;
    struct backend_options options;
    struct footprint footprint;
    const struct kernels *kernels;
    struct team *team;
    struct weights weights;

    /* [page][kv_layer][kv head]: values [PAGE_TOKENS][head_dim], then keys [head_dim][PAGE_TOKENS].
     * In int8, a struct token_ranges follows each of the two. */
    char *pool;

    /* [slot][state_layer]: the convolution's past, then h; each is [strip of channels][value][channel] */
    char *slots;

    /* The step that is running, and what is worked out once for each of its rows. */
    const struct step *step;
    uint32_t *tokens;        /* with token_from_pick() resolved */
    uint32_t *sequence_of;   /* indices into step->sequences */
    float *turns;            /* [row][its own position, then its sinks'][n_pairs][cos, sin] */
    uint32_t *picked_rows;   /* the distinct rows that picks name */
    uint32_t *logits_row_of; /* a picked row's place among them */
    uint32_t n_picked_rows;

    char *work; /* the mapping that holds every array above and below */
    float *buffers[N_BUFFERS];
    float *tiles;         /* a product's input, normed, as [tile][input][row of the tile] */
    float *logits;        /* [n_picked_rows][n_vocab] */
    uint32_t *first_tile; /* where each sequence starts among attention's tiles */
    float *rates;         /* Mamba-1's A: [state_layer][n_inner][n_state] */
    float *squares;       /* OP_NORM's sums: [row][share.n_norm_runs] */
    struct scratch *scratch;

    struct results results[MAX_STEPS_IN_FLIGHT];
    uint64_t n_submitted, n_waited;
};

static inline float *buffer_row(const struct backend *backend, enum buffer buffer, uint32_t row)
{
    return backend->buffers[buffer] + (size_t)row * backend->program->widths[buffer];
}

static inline float *slot_at(const struct backend *backend, uint32_t slot)
{
    return (float *)(backend->slots + slot * backend->footprint.slot_bytes);
}

/* 1 / sqrt(mean(x^2) + epsilon) */
float inverse_rms(const float *x, uint32_t n, float epsilon);

void run_embed(struct backend *backend, const struct op *op);
void run_product(struct backend *backend, const struct op *op); /* LINEAR, GATED, PROJECT and HEAD */
void run_activate(struct backend *backend, const struct op *op);
void run_turns(struct backend *backend); /* before a step's first ATTEND */
void run_attend(struct backend *backend, const struct op *op);
void run_conv(struct backend *backend, const struct op *op);
void run_scan(struct backend *backend, const struct op *op);
void compute_rates(struct backend *backend); /* once the weights are loaded */

/* What ranks do together. These fail if one is lost. */
enum status run_sum(struct backend *backend, const struct op *op, struct error *err);
enum status run_gather(struct backend *backend, const struct op *op, struct error *err); /* also after HEAD */
enum status run_norm(struct backend *backend, const struct op *op, struct error *err);
