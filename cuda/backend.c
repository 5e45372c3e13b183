/* backend.c - the CUDA back end's face: finding a card, loading a program onto it, letting go. */
#include <stdio.h>
#include <stdlib.h>

#include "base/size.h"
#include "check.h"
#include "collective.h"
#include "kernels/norm.h"
#include "route.h"
#include "steps.h"
#include "weights.h"

enum { MAX_GRID_ROWS = 65535 /* CUDA's limit on a grid's second dimension */ };

/* What CUDA itself takes while loading: kernels, graphs, cuBLAS and the weights' way in. */
enum { LIBRARY_BYTES = 256 << 20, NCCL_BYTES = 512 << 20 };

static int attribute(enum cudaDeviceAttr which, uint32_t ordinal)
{
    int value = 0;
    cudaDeviceGetAttribute(&value, which, (int)ordinal);
    return value;
}

/* About what a process takes by opening a card, much of it a stack for each thread. */
static size_t context_bytes(uint32_t ordinal)
{
    size_t n_threads = (size_t)attribute(cudaDevAttrMultiProcessorCount, ordinal) *
                       (size_t)attribute(cudaDevAttrMaxThreadsPerMultiProcessor, ordinal);
    return (n_threads << 10) + (272 << 20);
}

/* These count as working space, so that --memory bounds all that the worker holds. */
static size_t library_bytes(const struct program *program, const struct backend_options *options)
{
    return context_bytes(options->ordinal) + LIBRARY_BYTES + (program->share.n_ranks ? NCCL_BYTES : 0);
}

static struct tiling tiling_on_card(const struct program *program, const struct backend_options *options)
{
    return tiling_for(program, options->dtype,
                      (uint32_t)attribute(cudaDevAttrMultiProcessorCount, options->ordinal));
}

static enum status cuda_probe(uint32_t ordinal, struct device_info *info, struct error *err)
{
    int n_cards = 0, driver = 0;
    if (cudaDriverGetVersion(&driver) || driver == 0)
        return fail(err, STATUS_UNSUPPORTED, "no NVIDIA driver is installed");
    cudaError_t code = cudaGetDeviceCount(&n_cards);
    if (code)
        return fail(err, STATUS_UNSUPPORTED, "%s (the driver is for CUDA %d.%d, this build for %d.%d)",
                    cudaGetErrorString(code), driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000,
                    CUDART_VERSION % 1000 / 10);
    if (ordinal >= (uint32_t)n_cards)
        return fail(err, STATUS_INVALID, "there is no card %u; CUDA sees %d", ordinal, n_cards);

    struct cudaDeviceProp card;
    TRY_CUDA(cudaGetDeviceProperties(&card, (int)ordinal));
    if (card.major < 8)
        return fail(err, STATUS_UNSUPPORTED, "the %s has compute capability %d.%d, and 8.0 is the least",
                    card.name, card.major, card.minor);
    size_t free_bytes = 0, total_bytes = 0;
    TRY_CUDA(cudaSetDevice((int)ordinal));
    TRY_CUDA(cudaMemGetInfo(&free_bytes, &total_bytes));
    *info = (struct device_info){.free_bytes = free_bytes + context_bytes(ordinal), .depth = N_LANES};
    snprintf(info->name, sizeof info->name, "%.127s", card.name);
    return STATUS_OK;
}

static struct footprint cuda_measure(const struct program *program, const struct backend_options *options)
{
    struct tiling tiling = tiling_on_card(program, options);
    return (struct footprint){
        .weight_bytes = weights_place(program, options->dtype, NULL, NULL),
        .work_bytes = work_place(program, options, &tiling, NULL).n_bytes + library_bytes(program, options),
        .page_bytes = pool_page_bytes(program, options),
        .slot_bytes = pool_slot_bytes(program),
    };
}

static enum status check_sizes(const struct backend *backend, struct error *err)
{
    const struct step_limits *limits = &backend->options.limits;
    if (backend->program->head_dim > ATTEND_MAX_HEAD_DIM)
        return fail(err, STATUS_UNSUPPORTED, "head_dim is %u, and the CUDA back end takes at most %d",
                    backend->program->head_dim, ATTEND_MAX_HEAD_DIM);
    if (backend->program->recurrence.n_state > SCAN_MAX_STATE)
        return fail(err, STATUS_UNSUPPORTED, "the state size is %u, and the CUDA back end takes at most %d",
                    backend->program->recurrence.n_state, SCAN_MAX_STATE);
    for (const struct op *op = backend->program->ops; op < backend->program->ops + backend->program->n_ops;
         op++)
        if (op->norm && op->matrix && op->matrix->n_cols > NORM_MAX_COLUMNS)
            return fail(err, STATUS_UNSUPPORTED, "a norm is %u wide, and the CUDA back end takes at most %d",
                        op->matrix->n_cols, NORM_MAX_COLUMNS);
    uint32_t most = MAX_GRID_ROWS / 2 - backend->tiling.n_filling;
    if (MAX(limits->n_rows, limits->n_picks) > most)
        return fail(err, STATUS_UNSUPPORTED,
                    "a step may hold %u tokens, and the CUDA back end takes at most %u: lower --step-tokens",
                    MAX(limits->n_rows, limits->n_picks), most);
    return STATUS_OK;
}

static enum status allocate(struct backend *backend, struct error *err)
{
    const struct program *program = backend->program;
    const struct backend_options *options = &backend->options;
    struct footprint size = cuda_measure(program, options);
    size.work_bytes -= library_bytes(program, options);
    backend->weights = calloc(program->n_weights, sizeof *backend->weights);
    if (!backend->weights)
        return fail(err, STATUS_INTERNAL, "out of memory");
    TRY_CUDA(cudaMalloc(&backend->memory, size.work_bytes + size.weight_bytes));
    backend->work = work_place(program, options, &backend->tiling, backend->memory);
    weights_place(program, options->dtype, (char *)backend->memory + size.work_bytes, backend->weights);

    TRY_CUDA(cudaMemsetAsync(backend->memory, 0, size.work_bytes, backend->on.stream));
    TRY_CUDA(cudaMemcpyAsync(backend->work.frequencies, program->rope.frequencies,
                             program->rope.n_pairs * sizeof(double), cudaMemcpyHostToDevice,
                             backend->on.stream));
    return pool_open(&backend->pool, program, options, err);
}

static enum status fill(struct backend *backend, struct error *err)
{
    const struct backend_options *options = &backend->options;
    TRY_CUDA(cudaSetDevice((int)options->ordinal));
    int major = attribute(cudaDevAttrComputeCapabilityMajor, options->ordinal);
    backend->tiling = tiling_on_card(backend->program, options);
    backend->on = (struct launch){
        .dtype = options->dtype,
        .n_multiprocessors = (uint32_t)attribute(cudaDevAttrMultiProcessorCount, options->ordinal),

        .shared_bytes = (uint32_t)attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, options->ordinal),
        .dependent = major >= 9 && !options->portable,
        .wgmma = attend_has_hopper() && !options->portable};
    backend->has_fp8 = route_has_fp8(options);
    TRY(check_sizes(backend, err));
    TRY_CUDA(cudaStreamCreateWithFlags(&backend->on.stream, cudaStreamNonBlocking));
    TRY(allocate(backend, err));
    if (backend->program->share.n_ranks)
        TRY(collective_open(backend, err));

    struct upload *upload = NULL;
    TRY(upload_start(backend->program, options, backend->weights, &upload, err));
    enum status opened = steps_open(backend, err);
    TRY(upload_finish(upload, err));
    TRY(opened);
    return steps_rehearse(backend, err);
}

static void cuda_close(struct backend *backend)
{
    collective_close(backend); /* first, since a step may be waiting for a lost rank */
    cudaDeviceSynchronize();
    steps_close(backend);
    pool_close(&backend->pool);
    cudaFree(backend->memory);
    if (backend->on.stream)
        cudaStreamDestroy(backend->on.stream);
    free(backend->weights);
    free(backend);
}

static enum status cuda_load(const struct program *program, const struct backend_options *options,
                             struct backend **loaded, struct error *err)
{
    struct backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return fail(err, STATUS_INTERNAL, "out of memory");
    backend->program = program;
    backend->options = *options;
    enum status status = fill(backend, err);
    if (status)
        cuda_close(backend);
    else
        *loaded = backend;
    return status;
}

static enum status cuda_save_pages(struct backend *backend, const uint32_t *pages, uint32_t n_pages,
                                   void *out, struct error *err)
{
    return pool_save(&backend->pool, pages, n_pages, out, err);
}

static enum status cuda_restore_pages(struct backend *backend, const uint32_t *pages, uint32_t n_pages,
                                      const void *in, struct error *err)
{
    return pool_restore(&backend->pool, pages, n_pages, in, err);
}

static enum status cuda_save_slot(struct backend *backend, uint32_t slot, void *out, struct error *err)
{
    return pool_save_slot(&backend->pool, slot, out, err);
}

static enum status cuda_restore_slot(struct backend *backend, uint32_t slot, const void *in,
                                     struct error *err)
{
    return pool_restore_slot(&backend->pool, slot, in, err);
}

static enum status cuda_inspect(struct backend *backend, enum buffer buffer, uint32_t n_rows, float *out,
                                struct error *err)
{
    size_t n_values = (size_t)n_rows * backend->program->widths[buffer];
    enum dtype dtype = buffer_dtype(backend->program, buffer, backend->on.dtype);
    void *widened = NULL;
    TRY_CUDA(cudaMalloc(&widened, n_values * sizeof *out));
    launch_convert(0, backend->work.buffers[buffer], dtype, n_values, widened, DTYPE_F32);
    cudaError_t code = cudaMemcpy(out, widened, n_values * sizeof *out, cudaMemcpyDeviceToHost);
    cudaFree(widened);
    return cuda_status(code, "reading a buffer", err);
}

__attribute__((visibility("default"))) const struct backend_api ringside_backend = {
    .probe = cuda_probe,
    .measure = cuda_measure,
    .load = cuda_load,
    .submit = steps_submit,
    .finished = steps_finished,
    .wait = steps_wait,
    .save_pages = cuda_save_pages,
    .restore_pages = cuda_restore_pages,
    .save_slot = cuda_save_slot,
    .restore_slot = cuda_restore_slot,
    .inspect = cuda_inspect,
    .close = cuda_close,
};
