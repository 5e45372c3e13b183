#include "route.h"

#include "kernels/batch.h"
#include "kernels/norm.h"

enum { FP8_FEW_ROWS = 16 /* past which FP8 tensor cores win, where there are any */ };

bool route_has_fp8(const struct backend_options *options)
{
    int major = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, (int)options->ordinal);
    return gemm_has_fp8(major) && !options->portable && options->dtype != DTYPE_F32;
}

static enum gemm_operands operands_of(const struct weight *matrix, bool has_fp8)
{
    bool by_row = matrix->group >= matrix->n_cols;
    if (matrix->format != WEIGHT_FP8 || !has_fp8 || matrix->n_rows % 16 ||
        matrix->n_cols % (by_row ? 16 : 128) || matrix->n_cols > NORM_MAX_COLUMNS)
        return GEMM_PLAIN;
    return by_row ? GEMM_FP8_BY_ROW : GEMM_FP8_BY_BLOCK;
}

struct route route_of(const struct weight *matrix, enum dtype dtype, bool has_fp8)
{
    struct route route = {.operands = operands_of(matrix, has_fp8)};
    route.unpacks = matrix->format != WEIGHT_PLAIN && route.operands == GEMM_PLAIN;
    if (product_takes(&(struct matrix){.format = matrix->format, .k = matrix->n_cols}, dtype))
        route.few_rows = route.operands == GEMM_PLAIN ? batch_most_rows(matrix->format) : FP8_FEW_ROWS;
    return route;
}
