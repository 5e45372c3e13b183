/* route.h - which way a product takes: our own kernels for a few rows, or cuBLAS for many.
 *
 * It depends only on what is known before loading, so that working space is reserved
 * for the ways that a step can take, and no others.
 */
#pragma once

#include "compute/backend.h"
#include "gemm.h"

struct route {
    uint32_t few_rows;           /* the most that our own kernels get; 0 if they cannot take the matrix */
    enum gemm_operands operands; /* for more rows */
    bool unpacks;                /* whether cuBLAS needs the matrix written out plain */
};

/* Whether the card has FP8 tensor cores that cuBLAS can use as we need, and the options allow them. */
bool route_has_fp8(const struct backend_options *options);

struct route route_of(const struct weight *matrix, enum dtype dtype, bool has_fp8);

static inline uint32_t route_most_rows(const struct op *op, const struct step_limits *limits)
{
    return op->kind == OP_HEAD ? limits->n_picks : limits->n_rows;
}
