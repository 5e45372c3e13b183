#include "compute/program.h"

#include "compute/packed.h"

uint64_t weight_bytes(const struct weight *weight, enum dtype dtype)
{
    if (weight->format != WEIGHT_PLAIN)
        return weight->n_rows * (packed_row_bytes(weight) + packed_row_groups(weight) * sizeof(packed_group));
    return (uint64_t)weight->n_rows * weight->n_cols * dtype_bytes(weight_dtype(weight, dtype));
}

static uint64_t kv_layer_token_bytes(const struct program *program, enum dtype dtype, bool int8)
{
    return 2 * program->n_kv_heads * kv_head_bytes(program, dtype, int8);
}

uint64_t program_kv_token_bytes(const struct program *program, enum dtype dtype, bool int8)
{
    return program->n_kv_layers * kv_layer_token_bytes(program, dtype, int8);
}

uint64_t program_state_bytes(const struct program *program)
{
    const struct recurrence *r = &program->recurrence;
    return r->n_layers * (recurrence_conv_values(r) + recurrence_scan_values(r)) * sizeof(float);
}

static struct cost conv_cost(const struct recurrence *r, const struct op *op, const struct workload *work)
{
    return (struct cost){.bytes = (work->n_rows ? weight_bytes(op->taps, DTYPE_F32) : 0) +
                                  2 * work->n_sequences * recurrence_conv_values(r) * sizeof(float),
                         .flops = 2 * work->n_rows * r->n_conv * r->conv_width};
}

/* A value of state is decayed, added to and read out: five operations. */
static struct cost scan_cost(const struct recurrence *r, const struct op *op, enum dtype dtype,
                             const struct workload *work)
{
    uint64_t n_bytes = weight_bytes(op->a_log, dtype) + (op->matrix ? weight_bytes(op->matrix, dtype) : 0);
    return (struct cost){.bytes = (work->n_rows ? n_bytes : 0) +
                                  2 * work->n_sequences * recurrence_scan_values(r) * sizeof(float),
                         .flops = work->n_rows * r->n_inner * (5 * r->n_state + 2 * r->dt_rank)};
}

struct cost op_cost(const struct program *program, const struct op *op, enum dtype dtype,
                    const struct workload *work)
{
    if (op->kind == OP_EMBED)
        return (struct cost){.bytes = work->n_rows * op->matrix->n_cols * dtype_bytes(dtype)};
    if (op->kind == OP_ATTEND)
        return (struct cost){.bytes = work->n_keys * kv_layer_token_bytes(program, dtype, work->kv_int8),
                             .flops = 4 * work->n_scores * program->n_heads * program->head_dim};
    if (op->kind == OP_CONV)
        return conv_cost(&program->recurrence, op, work);
    if (op->kind == OP_SCAN)
        return scan_cost(&program->recurrence, op, dtype, work);
    if (!op->matrix)
        return (struct cost){0};
    uint64_t n_rows = op->kind == OP_HEAD ? work->n_picks : work->n_rows;
    return (struct cost){.bytes = n_rows ? weight_bytes(op->matrix, dtype) : 0,
                         .flops = 2 * n_rows * op->matrix->n_rows * op->matrix->n_cols};
}

struct cost program_cost(const struct program *program, enum dtype dtype, const struct workload *work)
{
    struct cost total = {0};
    for (uint32_t i = 0; i < program->n_ops; i++) {
        struct cost cost = op_cost(program, &program->ops[i], dtype, work);
        total.bytes += cost.bytes;
        total.flops += cost.flops;
    }
    return total;
}

const char *op_name(enum op_kind kind)
{
    static const char *const names[] = {
        [OP_EMBED] = "embed",     [OP_LINEAR] = "linear", [OP_ATTEND] = "attend", [OP_GATED] = "gated",
        [OP_PROJECT] = "project", [OP_CONV] = "conv",     [OP_SCAN] = "scan",     [OP_HEAD] = "head",
        [OP_SUM] = "sum",         [OP_GATHER] = "gather", [OP_NORM] = "norm",     [OP_ACTIVATE] = "activate",
    };
    return names[kind];
}
