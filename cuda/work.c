#include "work.h"

#include "carve.h"
#include "kernels/batch.h"
#include "route.h"

static void place_products(struct work *work, struct carver *carver, const struct program *program,
                           const struct backend_options *options)
{
    size_t n_normed = 0, n_reordered = 0, n_shrunk = 0, n_unpacked = 0, width = dtype_bytes(options->dtype);
    size_t n_rows = ROUND_UP(MAX(options->limits.n_rows, options->limits.n_picks), GEMM_FP8_ROWS);
    bool has_fp8 = route_has_fp8(options);
    for (const struct op *op = program->ops; op < program->ops + program->n_ops; op++) {
        const struct weight *matrix = op->matrix;
        if (!matrix)
            continue;
        work->n_sums = MAX(work->n_sums, (size_t)batch_most_rows(matrix->format) * matrix->n_rows);
        n_normed = MAX(n_normed, op->norm ? matrix->n_cols : 0);
        n_reordered = MAX(n_reordered, matrix->order ? matrix->n_cols : 0);
        n_shrunk = MAX(n_shrunk, matrix->format == WEIGHT_FP8 ? matrix->n_cols : 0);
        struct route route = route_of(matrix, options->dtype, has_fp8);
        if (route.unpacks && route_most_rows(op, &options->limits) > route.few_rows)
            n_unpacked = MAX(n_unpacked, (size_t)matrix->n_rows * matrix->n_cols);
    }
    work->normed = carve(carver, n_rows * n_normed * width);
    work->reordered = carve(carver, n_rows * n_reordered * width);
    CARVE(carver, work->shrunk, n_rows * n_shrunk);
    CARVE(carver, work->shrunk_scales, n_rows * DIV_UP(n_shrunk, 128));
    work->unpacked = carve(carver, n_unpacked * width);
    CARVE(carver, work->sums, work->n_sums);
    work->ungated = program->widths[BUFFER_UNGATED]
                        ? work->buffers[BUFFER_UNGATED]
                        : carve(carver, n_rows * 2 * program->widths[BUFFER_FFN] * width);
    work->gemm_workspace = carve(carver, GEMM_WORKSPACE_BYTES);

    const struct recurrence *r = &program->recurrence;
    work->selection = carve(carver, n_rows * program->widths[BUFFER_SELECTION] * width);
    work->ranks = carve(carver, n_rows * r->dt_rank * width);
    CARVE(carver, work->raw_dt, r->dt_rank ? n_rows * r->n_inner : 0);
}

static void place_collectives(struct work *work, struct carver *carver, const struct program *program,
                              const struct backend_options *options)
{
    size_t n_rows = options->limits.n_rows, n_picks = options->limits.n_picks, n_own_bytes = 0;
    for (const struct op *op = program->ops; op < program->ops + program->n_ops; op++) {
        if (op->kind == OP_HEAD)
            n_own_bytes = MAX(n_own_bytes, n_picks * head_stride(op) * sizeof(float));
        if (op->kind == OP_GATHER)
            n_own_bytes = MAX(n_own_bytes, n_rows * program->widths[op->in] * dtype_bytes(options->dtype));
    }
    work->gathered = carve(carver, program->share.n_ranks * n_own_bytes);
    CARVE(carver, work->squares, n_rows * program->share.n_norm_runs);
}

struct work work_place(const struct program *program, const struct backend_options *options,
                       const struct tiling *tiling, void *base)
{
    struct carver carver = {(uintptr_t)base, 256};
    struct work work = {.logits_stride = ROUND_UP(program->n_vocab, 8)};
    size_t n_rows = options->limits.n_rows, n_picks = options->limits.n_picks,
           width = dtype_bytes(options->dtype);

    size_t widest_bytes = 0;
    for (int b = 0; b < N_BUFFERS; b++) {
        size_t row_bytes = buffer_row_bytes(program, b, options->dtype);
        work.buffers[b] = carve(&carver, ROUND_UP(n_rows, GEMM_FP8_ROWS) * row_bytes);
        widest_bytes = MAX(widest_bytes, row_bytes);
    }
    work.spare = carve(&carver, n_picks * widest_bytes);
    place_products(&work, &carver, program, options);
    place_collectives(&work, &carver, program, options);
    struct plan_size largest = plan_largest(tiling, &options->limits);
    for (int lane = 0; lane < N_LANES; lane++)
        work.plans[lane] = carve(&carver, plan_place(&largest, NULL).n_bytes);
    CARVE(&carver, work.tokens, n_rows);
    CARVE(&carver, work.chosen, n_picks);

    size_t n_partial_heads = (size_t)tiling_max_partials(tiling, options->limits.n_rows) * program->n_heads;
    CARVE(&carver, work.frequencies, program->rope.n_pairs);
    CARVE(&carver, work.angles, n_rows * 2 * program->rope.n_pairs);
    work.queries = carve(&carver, n_rows * 2 * program->n_heads * program->head_dim * width);
    CARVE(&carver, work.partials, n_partial_heads * program->head_dim);
    CARVE(&carver, work.partial_weights, n_partial_heads);
    CARVE(&carver, work.tickets, 1 + n_rows * program->n_heads);

    CARVE(&carver, work.logits, ROUND_UP(n_picks, GEMM_FP8_ROWS) * work.logits_stride);
    CARVE(&carver, work.scores, n_picks * work.logits_stride);
    CARVE(&carver, work.pick_states, n_picks);
    CARVE(&carver, work.pick_chunks, n_picks * DIV_UP(program->n_vocab, PICK_CHUNK));

    work.n_bytes = carver.next - (uintptr_t)base;
    return work;
}
