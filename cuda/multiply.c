#include "multiply.h"

#include "kernels/batch.h"
#include "kernels/norm.h"
#include "kernels/rows.h"
#include "route.h"

/* What an op makes of its product. */
struct destination {
    enum product_output output;
    void *out;
    uint32_t stride;
    const float *bias;
    float scale;
};

static struct destination destination_of(const struct backend *backend, const struct op *op)
{
    const struct work *work = &backend->work;
    const float *bias = weight_address(backend, op->bias);
    uint32_t width = op->matrix->n_rows;
    switch (op->kind) {
    case OP_HEAD:
        return (struct destination){PRODUCT_FLOATS, work->logits, head_stride(op), NULL, op->scale};
    case OP_SCAN:
        return (struct destination){PRODUCT_FLOATS, work->raw_dt, width, NULL, 1};
    case OP_PROJECT:
        return (struct destination){op->overwrites ? PRODUCT_FLOATS : PRODUCT_ADD, work->buffers[op->out],
                                    width, bias, op->scale};
    case OP_GATED:
        return (struct destination){PRODUCT_GATE, work->buffers[op->out], width / 2, bias, 1};
    default:
        return (struct destination){
            PRODUCT_STORE, (char *)work->buffers[op->out] + op->first_output * dtype_bytes(backend->on.dtype),
            backend->program->widths[op->out], bias, 1};
    }
}

static void *source_of(const struct backend *backend, const struct op *op)
{
    return op->kind == OP_SCAN ? backend->work.ranks : backend->work.buffers[op->in];
}

static uint32_t n_norm_groups(const struct backend *backend, const struct op *op)
{
    return op->in == BUFFER_SCANNED ? backend->program->recurrence.n_groups : 1;
}

/* Where ready_input() leaves the product's input. */
static void *input_of(const struct backend *backend, const struct op *op)
{
    return op->matrix->order ? backend->work.reordered
           : op->norm        ? backend->work.normed
                             : source_of(backend, op);
}

static void ready_input(const struct backend *backend, const struct op *op, const uint32_t *rows,
                        uint32_t n_rows)
{
    const struct work *work = &backend->work;
    if (op->norm)
        launch_norm(&backend->on, &(struct norm_args){
                                      .x = source_of(backend, op),
                                      .rows = rows,
                                      .gain = weight_address(backend, op->norm),
                                      .n_rows = n_rows,
                                      .dim = op->matrix->n_cols,
                                      .n_groups = n_norm_groups(backend, op),
                                      .epsilon = backend->program->norm_epsilon,
                                      .out = work->normed,
                                  });
    if (op->matrix->order)
        launch_reorder(&backend->on, op->norm ? work->normed : source_of(backend, op),
                       placed(backend, op->matrix)->order, n_rows, op->matrix->n_cols, work->reordered);
}

/* Whether the kernel that reads the input may also norm it. */
static bool norm_can_ride(const struct backend *backend, const struct op *op)
{
    return op->norm && !op->matrix->order && n_norm_groups(backend, op) == 1;
}

/* Memory is idle during Mamba-1's small kernels, and where a matrix has blocks for only half the SMs. */
static bool fetches_ahead(const struct backend *backend, const struct op *op, uint32_t n_rows)
{
    bool is_narrow = 2 * op->matrix->n_rows <= PRODUCT_TILE_ROWS * backend->on.n_multiprocessors;
    return op->in == BUFFER_CONVOLVED || (op->in == BUFFER_SCANNED && backend->program->recurrence.dt_rank) ||
           (op->kind == OP_PROJECT && is_narrow && n_rows == 1);
}

static void multiply_few(const struct backend *backend, const struct op *op, const uint32_t *rows,
                         uint32_t n_rows)
{
    struct destination to = destination_of(backend, op);
    struct product_args args = {
        .matrix = placed(backend, op->matrix)->matrix,
        .bias = to.bias,
        .x = input_of(backend, op),
        .n_rows = n_rows,
        .epsilon = backend->program->norm_epsilon,
        .scale = to.scale,
        .fetches_ahead = fetches_ahead(backend, op, n_rows),
        .output = to.output,
        .out_stride = to.stride,
        .out = to.out,
    };
    if (norm_can_ride(backend, op) && product_norms(&args.matrix, n_rows)) {
        args.x = source_of(backend, op);
        args.gain = weight_address(backend, op->norm);
        args.rows = rows;
    } else {
        ready_input(backend, op, rows, n_rows);
    }
    if (n_rows <= PRODUCT_MAX_ROWS)
        launch_product(&backend->on, &args);
    else
        launch_batch(&backend->on, &args, backend->work.sums, backend->work.n_sums);
}

static struct route route_for(const struct backend *backend, const struct op *op)
{
    return route_of(op->matrix, backend->on.dtype, backend->has_fp8);
}

struct gemm_call multiply_gemm_call(const struct backend *backend, const struct op *op, uint32_t n_rows)
{
    const struct work *work = &backend->work;
    const struct matrix *matrix = &placed(backend, op->matrix)->matrix;
    struct destination to = destination_of(backend, op);
    struct route route = route_for(backend, op);
    return (struct gemm_call){
        .matrix = route.unpacks ? work->unpacked : matrix->data,
        .x = route.operands == GEMM_PLAIN ? input_of(backend, op) : work->shrunk,
        .out = to.output == PRODUCT_GATE ? work->ungated : to.out,
        .operands = route.operands,
        .matrix_scales = matrix->groups,
        .x_scales = work->shrunk_scales,
        .n_rows = n_rows,
        .width = matrix->n_rows,
        .k = matrix->k,
        .out_stride = to.output == PRODUCT_GATE ? matrix->n_rows : to.stride,
        .out_dtype = to.output == PRODUCT_ADD || to.output == PRODUCT_FLOATS ? DTYPE_F32 : backend->on.dtype,
        .scale = to.scale,
        .adds = to.output == PRODUCT_ADD,
    };
}

/* Whether the product goes to cuBLAS. */
static bool is_many(const struct backend *backend, const struct op *op, uint32_t n_rows)
{
    return n_rows > route_for(backend, op).few_rows;
}

/* Whether an op leaves its gate to the projection that follows it, which applies it on the way to FP8. */
static bool gates_late(const struct backend *backend, const struct op *op, uint32_t n_rows)
{
    const struct op *next = op + 1;
    return op->kind == OP_GATED && next->kind == OP_PROJECT && !op->bias && !backend->options.inspected &&
           is_many(backend, op, n_rows) && is_many(backend, next, n_rows) &&
           route_for(backend, next).operands != GEMM_PLAIN;
}

static void shrink_input(const struct backend *backend, const struct op *op, const uint32_t *rows,
                         const struct gemm_call *call)
{
    bool norms = norm_can_ride(backend, op), gates = gates_late(backend, op - 1, call->n_rows);
    const void *x = gates ? backend->work.ungated : norms ? source_of(backend, op) : input_of(backend, op);
    if (!norms)
        ready_input(backend, op, rows, call->n_rows);
    launch_shrink(&backend->on, &(struct shrink_args){
                                    .x = x,
                                    .rows = norms ? rows : NULL,
                                    .gain = norms ? weight_address(backend, op->norm) : NULL,
                                    .gates = gates,
                                    .n_rows = call->n_rows,
                                    .k = call->k,
                                    .epsilon = backend->program->norm_epsilon,
                                    .by_block = call->operands == GEMM_FP8_BY_BLOCK,
                                    .scale_stride = ROUND_UP(call->n_rows, GEMM_FP8_ROWS),
                                    .codes = backend->work.shrunk,
                                    .scales = backend->work.shrunk_scales,
                                });
}

static enum status multiply_many(struct backend *backend, const struct op *op, const uint32_t *rows,
                                 uint32_t n_rows, struct error *err)
{
    struct gemm_call call = multiply_gemm_call(backend, op, n_rows);
    struct destination to = destination_of(backend, op);
    if (call.operands == GEMM_PLAIN)
        ready_input(backend, op, rows, n_rows);
    else
        shrink_input(backend, op, rows, &call);
    if (route_for(backend, op).unpacks)
        launch_unpack(&backend->on, &placed(backend, op->matrix)->matrix, backend->work.unpacked);
    TRY(gemm_run(backend->gemm, &call, err));
    if (to.output == PRODUCT_GATE && !gates_late(backend, op, n_rows))
        launch_gate(&backend->on, call.out, to.bias, n_rows, to.stride, to.out);
    else if (to.bias)
        launch_add_bias(&backend->on, to.out, call.out_dtype, to.bias, to.scale, n_rows, call.width,
                        to.stride);
    return STATUS_OK;
}

enum status multiply(struct backend *backend, const struct op *op, const uint32_t *rows, uint32_t n_rows,
                     struct error *err)
{
    if (is_many(backend, op, n_rows))
        return multiply_many(backend, op, rows, n_rows, err);
    multiply_few(backend, op, rows, n_rows);
    return STATUS_OK;
}

enum status multiply_prepare(struct backend *backend, struct error *err)
{
    for (uint32_t i = 0; i < backend->program->n_ops; i++) {
        const struct op *op = &backend->program->ops[i];
        uint32_t n_rows = route_most_rows(op, &backend->options.limits);
        if (!op_has_product(op) || !is_many(backend, op, n_rows))
            continue;
        struct gemm_call call = multiply_gemm_call(backend, op, n_rows);
        TRY(gemm_prepare(backend->gemm, &call, err));
    }
    return STATUS_OK;
}
