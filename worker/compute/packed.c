#include "compute/packed.h"

#include <stdlib.h>

#include "compute/nibbles.h"
#include "compute/noise.h"
#include "compute/quantise.h"
#include "compute/widen.h"

enum {
    BATCH_BYTES = 512 << 10, /* of a file's values, which stay in cache until they are quantised */
    BATCH_WORDS = 32,        /* of each row, transposed at a time */
    POOL_WORDS = 4096,
    PIECE_BYTES = 2048,
};

/* One call's arguments, and its working memory. */
struct job {
    const struct weight *weight;
    const struct tensor *part;
    size_t n_rows, row_bytes, n_groups;
    uint32_t first_row, first_col, n_stored_cols; /* where the part lies among the stored codes */
    struct reader *reader;
    uint8_t *codes;
    packed_group *groups;
    void *buffers[2];
};

/* Replaces the job's buffers with zeroed ones. */
static enum status reserve(struct job *job, size_t first_bytes, size_t second_bytes, struct error *err)
{
    free(job->buffers[0]);
    free(job->buffers[1]);
    job->buffers[0] = calloc(first_bytes + 1, 1);
    job->buffers[1] = calloc(second_bytes + 1, 1);
    if (!job->buffers[0] || !job->buffers[1])
        return fail(err, STATUS_INTERNAL, "out of memory for reading %s", job->part->path);
    return STATUS_OK;
}

static packed_group int4_group(float scale, uint32_t zero)
{
    return (float_bits(scale) & ~(packed_group)PACKED_ZERO_MASK) | (zero & PACKED_ZERO_MASK);
}

/* Pieces from anywhere in a small pool cost only their copying. FP8 codes lie between 2 and 30 either side of
 * zero, int4 zeros between 6 and 9, and scales within a quarter of the one that gives the part's deviation.
 */
static void make_random(const struct job *job)
{
    bool is_int4 = job->weight->format == WEIGHT_INT4;
    uint64_t seed = job->part->seed, pool[POOL_WORDS + PIECE_BYTES / sizeof(uint64_t)];
    for (size_t i = 0; i < COUNT_OF(pool); i++)
        pool[i] =
            is_int4 ? noise_bits(seed, i) : (noise_bits(seed, i) & 0x9F9F9F9F9F9F9F9Fu) | 0x4040404040404040u;
    for (size_t at = 0, n_bytes = job->n_rows * job->row_bytes; at < n_bytes; at += PIECE_BYTES)
        memcpy(job->codes + at, (char *)pool + noise_bits(~seed, at) % (POOL_WORDS * sizeof *pool),
               MIN(PIECE_BYTES, n_bytes - at));

    float code_deviation = is_int4 ? 4.74f : 13.5f, usual = job->part->spread / sqrtf(3) / code_deviation;
    for (size_t i = 0; i < job->n_rows * job->n_groups; i++) {
        uint64_t bits = noise_bits(seed + 1, i);
        float scale = usual * (0.75f + (float)(uint8_t)bits / 512);
        job->groups[i] = is_int4 ? int4_group(scale, 6 + (uint32_t)(bits >> 62)) : float_bits(scale);
    }
}

static enum status read_values(struct job *job, struct error *err)
{
    size_t n_cols = job->weight->n_cols, stored_bytes = n_cols * dtype_bytes(job->part->dtype);
    size_t batch_rows = MIN(MAX(BATCH_BYTES / stored_bytes, 1), job->n_rows),
           padding = QUANTISE_BLOCK * sizeof(float);
    TRY(reserve(job, batch_rows * stored_bytes + padding, n_cols * sizeof(float) + padding, err));
    for (size_t first = 0; first < job->n_rows; first += batch_rows) {
        size_t n_rows = MIN(batch_rows, job->n_rows - first);
        TRY(tensor_read(job->part, job->reader, first * n_cols, n_rows * n_cols, job->buffers[0], err));
        for (size_t r = 0; r < n_rows; r++)
            quantise_row(job->weight, job->part->dtype, (char *)job->buffers[0] + r * stored_bytes,
                         job->buffers[1], job->codes + (first + r) * job->row_bytes,
                         job->groups + (first + r) * job->n_groups);
    }
    return STATUS_OK;
}

static enum status read_transposed(struct job *job, struct error *err)
{
    const struct stored_codes *stored = job->part->codes;
    size_t n_words = job->row_bytes / sizeof(uint32_t), line_bytes = stored->n_rows * sizeof(uint32_t);
    size_t n_lines = stored->packing == PACKING_AWQ ? WORD_NIBBLES : 1; /* for each word of a row */
    size_t run_words = job->n_rows / n_lines;
    uint64_t start = job->first_col / WORD_NIBBLES * line_bytes + job->first_row / n_lines * sizeof(uint32_t);
    TRY(reserve(job, BATCH_WORDS * line_bytes, 0, err));
    for (size_t first = 0; first < n_words; first += BATCH_WORDS) {
        struct nibble_rows out = {job->codes + first * sizeof(uint32_t), job->n_rows,
                                  MIN(BATCH_WORDS, n_words - first), job->row_bytes};
        TRY(tensor_read_runs(job->part, job->reader, start + first * line_bytes, line_bytes / n_lines,
                             out.n_words * n_lines, run_words * sizeof(uint32_t), job->buffers[0], err));
        const uint32_t *words = job->buffers[0];
        if (stored->packing == PACKING_AWQ)
            nibbles_from_awq(words, run_words, out);
        else
            nibbles_from_gptq(words, run_words, out);
    }
    return STATUS_OK;
}

/* The zero of a row's group g, in the low bits. */
static uint32_t stored_zero(const struct stored_codes *stored, const uint32_t *zeros, size_t row, size_t g,
                            size_t n_stored)
{
    if (!stored->zeros.path)
        return 8;
    if (stored->packing == PACKING_ROWS)
        return zeros[row / WORD_NIBBLES * n_stored + g] >> row % WORD_NIBBLES * 4;
    uint32_t word = zeros[g * DIV_UP(stored->n_rows, WORD_NIBBLES) + row / WORD_NIBBLES];
    if (stored->packing == PACKING_AWQ)
        return word >> awq_place(row) * 4;
    return (stored->packing == PACKING_GPTQ ? word + 0x11111111u : word) >> row % WORD_NIBBLES * 4;
}

/* A stored scale is repeated where it covers several rows, or several of the weight's groups. */
static enum status read_groups(struct job *job, struct error *err)
{
    const struct stored_codes *stored = job->part->codes;
    const struct tensor *scales = &stored->scales, *zeros = &stored->zeros;
    TRY(reserve(job, scales->n_values * dtype_bytes(scales->dtype), zeros->n_values * sizeof(uint32_t), err));
    TRY(tensor_read(scales, job->reader, 0, scales->n_values, job->buffers[0], err));
    if (zeros->path)
        TRY(tensor_read_bytes(zeros, job->reader, 0, zeros->n_values * sizeof(uint32_t), job->buffers[1],
                              err));

    uint32_t n_stored = DIV_UP(job->n_stored_cols, stored->scale_cols);
    uint32_t n_repeats = DIV_UP(stored->scale_cols, job->weight->group);
    uint32_t first_group = job->first_col / job->weight->group;
    size_t row_step = packing_is_by_input(stored->packing) ? 1 : n_stored,
           group_step = packing_is_by_input(stored->packing) ? stored->n_rows : 1;
    packed_group *out = job->groups;
    for (uint32_t row = job->first_row; row < job->first_row + job->n_rows; row++) {
        size_t first = row / stored->scale_rows * row_step;
        for (uint32_t i = first_group; i < first_group + job->n_groups; i++) {
            uint32_t g = n_repeats == 1 ? i : i / n_repeats;
            float scale = value_load(scales->dtype, job->buffers[0], first + g * group_step);
            scale = stored->scales_divide ? 1 / scale : scale;
            *out++ = stored->packing == PACKING_FP8
                         ? float_bits(scale)
                         : int4_group(scale, stored_zero(stored, job->buffers[1], row, g, n_stored));
        }
    }
    return STATUS_OK;
}

/* Kernels take e4m3's two NaNs for numbers, so a row that has one gets NaN for its scales. */
static void expose_nans(const struct job *job)
{
    for (size_t row = 0; row < job->n_rows; row++) {
        const uint8_t *codes = job->codes + row * job->row_bytes;
        if (memchr(codes, 0x7F, job->row_bytes) || memchr(codes, 0xFF, job->row_bytes))
            for (size_t g = 0; g < job->n_groups; g++)
                job->groups[row * job->n_groups + g] = float_bits(NAN);
    }
}

static enum status read_codes(struct job *job, struct error *err)
{
    uint32_t halved = job->weight->format == WEIGHT_INT4;
    size_t stride_bytes = job->n_stored_cols >> halved;
    if (packing_is_by_input(job->part->codes->packing))
        TRY(read_transposed(job, err));
    else
        TRY(tensor_read_runs(job->part, job->reader,
                             job->first_row * stride_bytes + (job->first_col >> halved), stride_bytes,
                             job->n_rows, job->row_bytes, job->codes, err));
    if (job->weight->order) {
        TRY(reserve(job, job->weight->n_cols * sizeof(uint32_t), 0, err));
        struct nibble_rows rows = {job->codes, job->n_rows, job->row_bytes / sizeof(uint32_t),
                                   job->row_bytes};
        nibbles_reorder(rows, job->weight->order, job->buffers[0]);
    }
    TRY(read_groups(job, err));
    if (job->weight->format == WEIGHT_FP8)
        expose_nans(job);
    return STATUS_OK;
}

/* A slice here starts at a whole word of rows and a whole group of columns. */
static enum status read_part(const struct weight *weight, uint32_t part, struct reader *reader,
                             uint8_t *codes, packed_group *groups, struct error *err)
{
    const struct tensor *tensor = &weight->parts[part];
    uint32_t stride = tensor->slice.stride ? tensor->slice.stride : weight->n_cols;
    struct job job = {
        .weight = weight,
        .part = tensor,
        .n_rows = packed_part_rows(weight, part),
        .row_bytes = packed_row_bytes(weight),
        .n_groups = packed_row_groups(weight),
        .first_row = tensor->first_row + (uint32_t)(tensor->slice.first / stride),
        .first_col = (uint32_t)(tensor->slice.first % stride),
        .n_stored_cols = stride,
        .reader = reader,
        .codes = codes,
        .groups = groups,
    };
    enum status status = STATUS_OK;
    if (!tensor->path)
        make_random(&job);
    else
        status = tensor->codes ? read_codes(&job, err) : read_values(&job, err);
    free(job.buffers[0]);
    free(job.buffers[1]);
    return status;
}

/* The least of the whole that holds a slice and can be read by itself. Random codes are made only whole. */
static struct tensor surroundings(const struct tensor *part)
{
    const struct slice *slice = &part->slice;
    uint64_t n_whole_rows = slice->n_whole / slice->stride, row = slice->first / slice->stride;
    uint32_t col = (uint32_t)(slice->first % slice->stride);
    uint64_t row_unit = part->path ? WORD_NIBBLES : n_whole_rows;
    uint32_t col_unit = part->path ? slice->group : slice->stride;
    uint64_t top = row - row % row_unit,
             bottom = MIN(ROUND_UP(row + part->n_values / slice->width, row_unit), n_whole_rows);
    uint32_t left = col - col % col_unit, right = MIN(ROUND_UP(col + slice->n_real, col_unit), slice->stride);

    struct tensor around = *part;
    around.n_values = (bottom - top) * (right - left);
    around.slice.first = top * slice->stride + left;
    around.slice.width = around.slice.n_real = right - left;
    return around;
}

/* Rows as packed_read() leaves them. */
struct rows {
    const struct weight *weight;
    uint8_t *codes;
    packed_group *groups;
};

/* `first` is where the slice starts among the values of `from`. Its groups may be smaller than those. */
static void copy_slice(struct rows from, uint64_t first, uint32_t n_real, size_t n_rows, struct rows to)
{
    size_t row = first / from.weight->n_cols, col = first % from.weight->n_cols;
    size_t halved = to.weight->format == WEIGHT_INT4, row_bytes = packed_row_bytes(to.weight);
    memset(to.codes, 0, n_rows * row_bytes);
    for (size_t r = 0; r < n_rows; r++) {
        memcpy(to.codes + r * row_bytes,
               from.codes + (row + r) * packed_row_bytes(from.weight) + (col >> halved), n_real >> halved);
        const packed_group *groups = from.groups + (row + r) * packed_row_groups(from.weight);
        for (size_t c = 0; c < to.weight->n_cols; c += to.weight->group)
            *to.groups++ = c < n_real ? groups[(col + c) / from.weight->group] : 0;
    }
}

enum status packed_read(const struct weight *weight, uint32_t part, struct reader *reader, uint8_t *codes,
                        packed_group *groups, struct error *err)
{
    const struct slice *slice = &weight->parts[part].slice;
    if (!slice->stride)
        return read_part(weight, part, reader, codes, groups, err);

    struct tensor around = surroundings(&weight->parts[part]);
    struct weight larger = {.n_cols = around.slice.width,
                            .n_parts = 1,
                            .parts = &around,
                            .format = weight->format,
                            .group = slice->group,
                            .order = weight->order};
    size_t n_rows = packed_part_rows(&larger, 0);
    struct rows read = {&larger, malloc(n_rows * packed_row_bytes(&larger)),
                        malloc(n_rows * packed_row_groups(&larger) * sizeof *groups)};
    enum status status = read.codes && read.groups
                             ? read_part(&larger, 0, reader, read.codes, read.groups, err)
                             : fail(err, STATUS_INTERNAL, "out of memory for reading weights");
    uint64_t ahead = slice->first - around.slice.first;
    if (!status)
        copy_slice(read, ahead / slice->stride * larger.n_cols + ahead % slice->stride, slice->n_real,
                   packed_part_rows(weight, part), (struct rows){weight, codes, groups});
    free(read.codes);
    free(read.groups);
    return status;
}
