/* state.h - a loaded CUDA back end. */
#pragma once

#include "gemm.h"
#include "pool.h"
#include "weights.h"
#include "work.h"

/* A recorded decode step, for plans padded to `size`. */
struct graph {
    struct plan_size size;
    cudaGraphExec_t replay;
};

enum { MAX_GRAPHS = 64 };

/* Steps take the lanes in turn, so the next plan can travel while this step runs. Host memory is pinned, and
 * the kernels write results straight into it. */
struct lane {
    void *host_plan, *device_plan;
    struct pick_result *results;
    struct ranked_token *ranked;
    cudaEvent_t uploaded, finished;
    uint32_t n_graphs;
    struct graph graphs[MAX_GRAPHS]; /* smallest first */
};

struct backend {
    const struct program *program;
    struct backend_options options;
    struct tiling tiling;
    struct launch on;
    bool has_fp8; /* see route_has_fp8() */
    cudaStream_t plan_stream;

    void *memory;                  /* the work area, then the weights */
    struct placed_weight *weights; /* one for each of the program's */
    struct work work;
    struct pool pool;
    struct gemm *gemm;
    struct collective *collective; /* NULL for a whole model */

    struct lane lanes[N_LANES];
    uint64_t n_submitted, n_waited;
};

static inline const struct placed_weight *placed(const struct backend *backend, const struct weight *weight)
{
    return &backend->weights[weight - backend->program->weights];
}

/* Takes NULL. */
static inline const void *weight_address(const struct backend *backend, const struct weight *weight)
{
    return weight ? placed(backend, weight)->matrix.data : NULL;
}
