/* multiply.h - the ops that are a matrix product, each by its route.
 *
 * A few rows go to our own kernel, whole. More go to cuBLAS, with the norm, gate
 * and bias as kernels around it, and a packed matrix is first written out plain,
 * unless it is FP8 and the card can multiply that.
 */
#pragma once

#include "state.h"

/* OP_SCAN's product is Mamba-1's raw dt, from work.ranks to work.raw_dt. */
static inline bool op_has_product(const struct op *op)
{
    return op->matrix && op->kind != OP_EMBED;
}

/* Readies cuBLAS for every product that a step may need. */
enum status multiply_prepare(struct backend *backend, struct error *err);

/* Queues the op for `rows` of its input, or for the first n_rows if that is NULL. */
enum status multiply(struct backend *backend, const struct op *op, const uint32_t *rows, uint32_t n_rows,
                     struct error *err);

struct gemm_call multiply_gemm_call(const struct backend *backend, const struct op *op, uint32_t n_rows);
