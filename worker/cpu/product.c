/* The ops that read a matrix. A product norms and transposes its input into tiles, then gives each member
 * one panel for a block of rows at a time; bias, gate and residual follow while the sums are in cache. */
#include <stdalign.h>

#include "base/size.h"
#include "cpu/convert.h"
#include "cpu/state.h"

enum {
    BLOCK_TILES = 16,   /* tiles that share one read of a panel */
    BLOCK_INPUTS = 192, /* so much of a panel stays in the first-level cache meanwhile */
};

struct product {
    struct backend *backend;
    const struct op *op;
    const struct loaded_weight *matrix;
    uint32_t n_rows, n_outputs;
    struct outputs out; /* of a whole panel, at the first row and column */
};

float inverse_rms(const float *x, uint32_t n, float epsilon)
{
    enum { N_SUMS = 8 }; /* independent, so that they become vectors */
    float sums[N_SUMS] = {0}, total = 0;
    size_t i = 0;
    for (; i + N_SUMS <= n; i += N_SUMS)
        for (size_t j = 0; j < N_SUMS; j++)
            sums[j] += x[i + j] * x[i + j];
    for (; i < n; i++)
        total += x[i] * x[i];
    for (size_t j = 0; j < N_SUMS; j++)
        total += sums[j];
    return 1.0f / sqrtf(total / (float)n + epsilon);
}

static void embed_task(void *argument, uint32_t row, uint32_t member)
{
    (void)member;
    const struct product *job = argument;
    const struct loaded_weight *matrix = job->matrix;
    uint32_t token = job->backend->tokens[row] - job->backend->program->share.first_token;
    uint32_t slot = panel_slot(matrix->dtype, token % PANEL);
    float *out = buffer_row(job->backend, BUFFER_RESIDUAL, row);
    if (token >= job->op->matrix->n_rows) {
        memset(out, 0, matrix->n_inputs * sizeof *out);
        return;
    }
    for (size_t k = 0; k < matrix->n_inputs; k++)
        out[k] = value_load(matrix->dtype, panel_line(matrix, token / PANEL, k), slot) * job->op->scale;
}

void run_embed(struct backend *backend, const struct op *op)
{
    struct product job = {
        .backend = backend, .op = op, .matrix = weights_matrix(&backend->weights, op->matrix)};
    team_run(backend->team, embed_task, &job, backend->step->n_rows);
}

/* Whole strips become vectors. */
static void norm_inputs(const float *restrict x, float scale, const float *restrict norm, size_t n,
                        float *restrict out)
{
    size_t k = 0;
    for (; k + STRIP <= n; k += STRIP)
        for (size_t i = 0; i < STRIP; i++)
            out[k + i] = x[k + i] * scale * norm[k + i];
    for (; k < n; k++)
        out[k] = x[k] * scale * norm[k];
}

/* The inputs of one of the job's rows, which are in `spare` if they had to be normed. */
static const float *row_inputs(const struct product *job, uint32_t row, float *spare)
{
    const struct backend *backend = job->backend;
    const struct op *op = job->op;
    const float *norm = weights_vector(&backend->weights, op->norm);
    const float *x = buffer_row(backend, op->in, op->kind == OP_HEAD ? backend->picked_rows[row] : row);
    if (!norm)
        return x;
    uint32_t n_inputs = job->matrix->n_inputs;
    uint32_t run = n_inputs / (op->in == BUFFER_SCANNED ? backend->program->recurrence.n_groups : 1);
    for (size_t k = 0; k < n_inputs; k += run)
        norm_inputs(x + k, inverse_rms(x + k, run, backend->program->norm_epsilon), norm + k, run, spare + k);
    return spare;
}

static uint32_t tile_height(const struct product *job, uint32_t first_row)
{
    return MIN(job->backend->kernels->tile_rows, job->n_rows - first_row);
}

/* A tile's inputs from k on. */
static float *tile_inputs(const struct product *job, uint32_t first_row, size_t k)
{
    return job->backend->tiles + (size_t)first_row * job->matrix->n_inputs + k * tile_height(job, first_row);
}

static void tile_task(void *argument, uint32_t tile, uint32_t member)
{
    const struct product *job = argument;
    const uint32_t *order = job->op->matrix->order;
    uint32_t first_row = tile * job->backend->kernels->tile_rows, n_rows = tile_height(job, first_row);
    size_t n_inputs = job->matrix->n_inputs;
    const float *rows[MAX_TILE];
    for (uint32_t r = 0; r < n_rows; r++)
        rows[r] = row_inputs(job, first_row + r, job->backend->scratch[member].rows + r * n_inputs);

    float *out = tile_inputs(job, first_row, 0);
    if (order)
        for (size_t k = 0; k < n_inputs; k++)
            for (size_t r = 0; r < n_rows; r++)
                out[k * n_rows + r] = rows[r][order[k]];
    else if (n_rows == 1)
        memcpy(out, rows[0], n_inputs * sizeof *out);
    else
        job->backend->kernels->interleave(rows, n_rows, job->matrix->n_inputs, out);
}

/* The rows that one panel is multiplied with. */
struct block {
    const struct product *job;
    uint32_t panel, first_row, n_rows;
    uint32_t first_column, n_columns;
    float *sums; /* [n_rows][PANEL] */
};

static void start_sums(const struct block *block)
{
    const struct product *job = block->job;
    const float *bias = weights_vector(&job->backend->weights, job->op->bias);
    memset(block->sums, 0, (size_t)block->n_rows * PANEL * sizeof(float));
    for (size_t r = 0; bias && r < block->n_rows; r++) {
        float *sums = block->sums + r * PANEL;
        memcpy(sums, bias + block->first_column, block->n_columns * sizeof *bias);
        if (job->op->kind == OP_GATED)
            memcpy(sums + STRIP, bias + job->n_outputs + block->first_column,
                   block->n_columns * sizeof *bias);
    }
}

static struct outputs outputs_of(const struct block *block, uint32_t row)
{
    struct outputs out = block->job->out;
    out.values += row * out.row_step + block->first_column;
    out.n_columns = block->n_columns;
    return out;
}

/* A panel's outputs lie a whole row apart, where the processor's own prefetching does not look. */
static void prefetch_outputs(const struct block *block, uint32_t row, uint32_t n_rows)
{
    struct outputs out = outputs_of(block, row);
    for (size_t r = 0; r < n_rows; r++)
        for (size_t i = 0; i < out.n_columns; i += STRIP)
            __builtin_prefetch(out.values + r * out.row_step + i, 1);
}

static void finish_tile(const struct block *block, uint32_t row, uint32_t n_rows, float *sums)
{
    const struct kernels *kernels = block->job->backend->kernels;
    struct outputs out = outputs_of(block, row);
    if (block->job->op->kind == OP_GATED)
        kernels->gate(sums, n_rows);
    kernels->store(sums, n_rows, &out);
}

/* `lines` hold the inputs from `first` to `end`. After the matrix's last, each tile is finished at once, so
 * that its stores drain behind the next one's product. */
static void multiply_lines(const struct block *block, enum dtype dtype, struct lines lines, uint32_t first,
                           uint32_t end)
{
    const struct product *job = block->job;
    const struct kernels *kernels = job->backend->kernels;
    bool is_last = end == job->matrix->n_inputs;
    for (uint32_t r = 0; r < block->n_rows; r += kernels->tile_rows) {
        uint32_t row = block->first_row + r, height = tile_height(job, row);
        float *sums = block->sums + (size_t)r * PANEL;
        if (is_last)
            prefetch_outputs(block, row, height);
        kernels->multiply(dtype, height, tile_inputs(job, row, first), lines, end - first, sums);
        if (is_last)
            finish_tile(block, row, height, sums);
    }
}

/* One row reads the panel once, and has no use for blocks of inputs. */
static void multiply_plain(const struct block *block)
{
    const struct loaded_weight *matrix = block->job->matrix;
    uint32_t step = block->n_rows == 1 ? matrix->n_inputs : BLOCK_INPUTS;
    for (uint32_t k = 0; k < matrix->n_inputs; k += step) {
        struct lines lines = {panel_line(matrix, block->panel, k), panel_line(matrix, block->panel, k + 1)};
        multiply_lines(block, matrix->dtype, lines, k, MIN(k + step, matrix->n_inputs));
    }
}

static void multiply_coded_row(const struct block *block)
{
    const struct product *job = block->job;
    const struct loaded_weight *matrix = job->matrix;
    struct coded_panel panel = {matrix->format, matrix->n_inputs, matrix->group,
                                panel_words(matrix, block->panel)};
    job->backend->kernels->multiply_codes(tile_inputs(job, block->first_row, 0), &panel, block->sums);
    finish_tile(block, block->first_row, 1, block->sums);
}

/* Several rows share the work of decoding. */
static void multiply_decoded(const struct block *block)
{
    const struct loaded_weight *matrix = block->job->matrix;
    alignas(64) float even[BLOCK_INPUTS / 2][PANEL], odd[BLOCK_INPUTS / 2][PANEL];
    for (uint32_t first = 0; first < matrix->n_inputs; first += BLOCK_INPUTS) {
        uint32_t end = MIN(first + BLOCK_INPUTS, matrix->n_inputs);
        for (uint32_t k = first; k < end;) {
            struct coded_lines codes = panel_codes(matrix, block->panel, k, end);
            block->job->backend->kernels->decode(codes, even[(k - first) / 2], odd[(k - first) / 2]);
            k += codes.n_inputs;
        }
        multiply_lines(block, DTYPE_F32, (struct lines){(char *)even, (char *)odd}, first, end);
    }
}

static void panel_task(void *argument, uint32_t item, uint32_t member)
{
    (void)member;
    const struct product *job = argument;
    const struct loaded_weight *matrix = job->matrix;
    uint32_t block_rows = BLOCK_TILES * job->backend->kernels->tile_rows;
    alignas(64) float sums[BLOCK_TILES * MAX_TILE * PANEL];
    struct block block = {
        .job = job,
        .panel = item % matrix->n_panels,
        .first_row = item / matrix->n_panels * block_rows,
        .sums = sums,
    };
    block.n_rows = MIN(block_rows, job->n_rows - block.first_row);
    block.first_column = block.panel * job->out.n_columns;
    block.n_columns = MIN(job->out.n_columns, job->n_outputs - block.first_column);

    start_sums(&block);
    if (matrix->format == WEIGHT_PLAIN)
        multiply_plain(&block);
    else if (block.n_rows == 1 && matrix->n_inputs % word_codes(matrix->format) == 0)
        multiply_coded_row(&block);
    else
        multiply_decoded(&block);
}

static struct outputs first_outputs(const struct backend *backend, const struct op *op)
{
    bool is_head = op->kind == OP_HEAD;
    return (struct outputs){
        .values = is_head ? backend->logits : backend->buffers[op->out] + op->first_output,
        .row_step = is_head ? backend->program->n_vocab : backend->program->widths[op->out],
        .n_columns = op->kind == OP_GATED ? STRIP : PANEL,
        .scale = op->kind == OP_PROJECT || is_head ? op->scale : 1,
        .adds = op->kind == OP_PROJECT && !op->overwrites,
    };
}

void run_product(struct backend *backend, const struct op *op)
{
    struct product job = {
        .backend = backend,
        .op = op,
        .matrix = weights_matrix(&backend->weights, op->matrix),
        .n_rows = op->kind == OP_HEAD ? backend->n_picked_rows : backend->step->n_rows,
        .n_outputs = op->kind == OP_GATED ? op->matrix->n_rows / 2 : op->matrix->n_rows,
        .out = first_outputs(backend, op),
    };
    uint32_t n_tiles = DIV_UP(job.n_rows, backend->kernels->tile_rows);
    team_run(backend->team, tile_task, &job, n_tiles);
    team_run(backend->team, panel_task, &job, DIV_UP(n_tiles, BLOCK_TILES) * job.matrix->n_panels);
}

/* The gate's kernel takes a strip of gates beside a strip of ups, as a panel's sums have them. */
static void activate_task(void *argument, uint32_t row, uint32_t member)
{
    (void)member;
    const struct product *job = argument;
    const float *gates = buffer_row(job->backend, job->op->in, row), *ups = gates + job->n_outputs;
    float *out = buffer_row(job->backend, job->op->out, row);
    alignas(64) float sums[PANEL] = {0};
    for (size_t i = 0; i < job->n_outputs; i += STRIP) {
        size_t n_bytes = MIN(STRIP, job->n_outputs - i) * sizeof *out;
        memcpy(sums, gates + i, n_bytes);
        memcpy(sums + STRIP, ups + i, n_bytes);
        job->backend->kernels->gate(sums, 1);
        memcpy(out + i, sums, n_bytes);
    }
}

void run_activate(struct backend *backend, const struct op *op)
{
    struct product job = {.backend = backend, .op = op, .n_outputs = backend->program->widths[op->out]};
    team_run(backend->team, activate_task, &job, backend->step->n_rows);
}
