/* tensor.h - where a model's numbers are, before a back end loads them.
 *
 * A tensor only describes its data. Each back end reads it into memory of its
 * own, in the type and layout that suit it, so nothing is held twice.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "base/reader.h"

enum dtype { DTYPE_F32, DTYPE_F16, DTYPE_BF16 };

static inline size_t dtype_bytes(enum dtype dtype)
{
    return dtype == DTYPE_F32 ? 4 : 2;
}

static inline const char *dtype_name(enum dtype dtype)
{
    return dtype == DTYPE_F32 ? "f32" : dtype == DTYPE_F16 ? "f16" : "bf16";
}

/* A block of a row-major tensor: rows of `width` values, which are zeros from column n_real on. */
struct slice {
    uint64_t n_whole, first; /* the whole's values, and which of them is the block's first */
    uint32_t stride;         /* a row of the whole; 0 for a tensor that is no slice */
    uint32_t width, n_real;
    uint32_t group; /* that of the whole's weight, if it is quantised */
};

/* A run of values: a stored tensor, some rows of one, or random numbers. */
struct tensor {
    uint64_t n_values;

    const char *path; /* for messages; NULL if the values are random */
    int fd;
    uint64_t offset_bytes;
    enum dtype dtype;

    /* Where the file holds a quantised matrix, which starts at offset_bytes: its layout, and our first row.
     */
    const struct stored_codes *codes;
    uint32_t first_row; /* a multiple of 8 */

    /* Random value i is fmaf(spread, noise_uniform(seed, i), center). */
    uint64_t seed;
    float center, spread;

    struct slice slice; /* if there is one, n_values is its size and the other fields describe the whole */
};

/* Where value i of a tensor is in the whole, or SLICE_PADDING. A macro, since kernels use it too. */
#define SLICE_PADDING UINT64_MAX
#define SLICE_SOURCE(slice, i)                                                                               \
    (!(slice).stride ? (i)                                                                                   \
     : (i) % (slice).width >= (slice).n_real                                                                 \
         ? SLICE_PADDING                                                                                     \
         : (slice).first + (i) / (slice).width * (slice).stride + (i) % (slice).width)

/* How a checkpoint lays out the codes of N outputs by K inputs, whose rows have G scales each. A word has 32
 * bits, and eight codes from its lowest bits up. */
enum packing {
    PACKING_AWQ,     /* words [K][N/8], zeros [G][N/8], both of outputs 0 2 4 6 1 3 5 7; scales [G][N] */
    PACKING_GPTQ_V2, /* words [K/8][N], zeros [G][N/8], scales [G][N] */
    PACKING_GPTQ,    /* the same, with 0x11111111 taken from each word of zeros */
    PACKING_ROWS,    /* words [N][K/8], zeros [N/8][G] or none, which means 8; scales [N][G] */
    PACKING_FP8,     /* bytes [N][K], scales [N / scale_rows][G] */
};

static inline bool packing_is_by_input(enum packing packing)
{
    return packing != PACKING_ROWS && packing != PACKING_FP8;
}

struct stored_codes {
    enum packing packing;
    uint32_t n_rows;                 /* N */
    uint32_t scale_rows, scale_cols; /* the block that shares a scale; those at the edges may be partial */
    struct tensor scales, zeros;     /* absent zeros have no path */
    bool scales_divide;              /* otherwise they multiply */
};

enum weight_format {
    WEIGHT_PLAIN,
    WEIGHT_INT4, /* (code - zero) * scale */
    WEIGHT_FP8,  /* an e4m3 code * scale */
};

static inline const char *weight_format_name(enum weight_format format)
{
    return format == WEIGHT_PLAIN ? "plain" : format == WEIGHT_INT4 ? "int4" : "fp8";
}

/* A row-major matrix, outputs by inputs, whose parts follow one another: Q, K and V make one weight, as do
 * gate and up. A vector (a norm's gain, a bias) has one row, and back ends keep it in f32. */
struct weight {
    uint32_t n_rows, n_cols;
    uint32_t n_parts;
    const struct tensor *parts; /* their n_values add up to n_rows * n_cols */

    /* A matrix that is not plain is read through packed.h. Its parts are whole rows, and those that hold
     * values are quantised as they are read. */
    enum weight_format format;
    uint32_t group;        /* columns that share a scale: 32, 64, 128 or n_cols */
    const uint32_t *order; /* column j multiplies input order[j]; NULL if that is input j */
};

/* Reads bytes [first, first + n_bytes) of a stored tensor. */
enum status tensor_read_bytes(const struct tensor *tensor, struct reader *reader, uint64_t first,
                              size_t n_bytes, void *out, struct error *err);

/* Reads n_runs runs of run_bytes, which start stride_bytes apart from byte `first` on, and joins them. */
enum status tensor_read_runs(const struct tensor *tensor, struct reader *reader, uint64_t first,
                             size_t stride_bytes, size_t n_runs, size_t run_bytes, void *out,
                             struct error *err);

/* Reads values [first, first + n_values) of a stored tensor, in the type they are stored in. */
enum status tensor_read(const struct tensor *tensor, struct reader *reader, uint64_t first, size_t n_values,
                        void *out, struct error *err);
