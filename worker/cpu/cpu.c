#include "cpu/cpu.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/size.h"
#include "cpu/host.h"
#include "cpu/pick.h"
#include "cpu/state.h"

enum { ALIGNMENT = 64 };

static const struct kernels *fastest_kernels(void)
{
    return kernels_avx512() ? kernels_avx512() : kernels_avx2() ? kernels_avx2() : kernels_portable();
}

static enum status cpu_probe(uint32_t ordinal, struct device_info *info, struct error *err)
{
    if (ordinal)
        return fail(err, STATUS_INVALID, "there is no CPU device %u; the only one is 0", ordinal);
    char processor[96];
    host_processor_name(processor, sizeof processor);
    *info = (struct device_info){.free_bytes = host_free_bytes(), .depth = 1};
    snprintf(info->name, sizeof info->name, "%s (%s)", processor, fastest_kernels()->name);
    return STATUS_OK;
}

/* Hands out consecutive arrays; without memory, it only adds up their sizes. */
struct arena {
    char *memory;
    size_t n_bytes;
};

static void *arena_take(struct arena *arena, size_t n_items, size_t item_bytes)
{
    void *taken = arena->memory ? arena->memory + arena->n_bytes : NULL;
    arena->n_bytes += ROUND_UP(n_items * item_bytes, ALIGNMENT);
    return taken;
}

#define TAKE(arena, array, n_items) ((array) = arena_take(arena, n_items, sizeof *(array)))

static struct scratch place_scratch(struct arena *arena, const struct program *program, size_t widest)
{
    struct scratch scratch;
    size_t head_dim = program->head_dim;
    TAKE(arena, scratch.rows, widest * MAX_TILE);
    TAKE(arena, scratch.head, head_dim);
    TAKE(arena, scratch.queries, head_dim * MAX_TILE);
    TAKE(arena, scratch.blended, ROUND_UP(head_dim, STRIP) * MAX_TILE);
    TAKE(arena, scratch.decay, (size_t)program->recurrence.n_state * STRIP);
    TAKE(arena, scratch.scores, program->n_vocab);
    TAKE(arena, scratch.odds, program->n_vocab);
    TAKE(arena, scratch.candidates, program->n_vocab);
    return scratch;
}

/* Points the back end's arrays into backend->work, and returns the size that it must have. */
static size_t place_arrays(struct backend *backend)
{
    const struct program *program = backend->program;
    const struct step_limits *limits = &backend->options.limits;
    const struct recurrence *recurrence = &program->recurrence;
    struct arena arena = {.memory = backend->work};
    size_t n_rows = limits->n_rows, n_picked_rows = MIN(limits->n_picks, limits->n_rows), widest = 0;

    for (size_t i = 0; i < N_BUFFERS; i++) {
        TAKE(&arena, backend->buffers[i], n_rows * program->widths[i]);
        widest = MAX(widest, program->widths[i]);
    }
    TAKE(&arena, backend->tiles, n_rows * widest);
    TAKE(&arena, backend->logits, n_picked_rows * program->n_vocab);
    TAKE(&arena, backend->tokens, n_rows);
    TAKE(&arena, backend->sequence_of, n_rows);
    TAKE(&arena, backend->turns, n_rows * 4 * program->rope.n_pairs);
    TAKE(&arena, backend->picked_rows, n_picked_rows);
    TAKE(&arena, backend->logits_row_of, n_rows);
    TAKE(&arena, backend->first_tile, limits->n_sequences);
    TAKE(&arena, backend->squares, n_rows * program->share.n_norm_runs);
    TAKE(&arena, backend->rates,
         recurrence->head_dim ? 0 : recurrence->n_layers * recurrence_scan_values(recurrence));
    for (size_t i = 0; i < MAX_STEPS_IN_FLIGHT; i++) {
        TAKE(&arena, backend->results[i].picks, limits->n_picks);
        TAKE(&arena, backend->results[i].ranked, limits->n_ranked);
    }
    TAKE(&arena, backend->scratch, backend->options.n_threads);
    for (uint32_t i = 0; i < backend->options.n_threads; i++) {
        struct scratch scratch = place_scratch(&arena, program, widest);
        if (backend->scratch)
            backend->scratch[i] = scratch;
    }
    return arena.n_bytes;
}

static struct footprint cpu_measure(const struct program *program, const struct backend_options *options)
{
    return (struct footprint){
        .weight_bytes = weights_measure(program, options->dtype),
        .work_bytes = place_arrays(&(struct backend){.program = program, .options = *options}),
        .page_bytes = PAGE_TOKENS * program_kv_token_bytes(program, options->dtype, options->kv_int8),
        .slot_bytes = program_state_bytes(program),
    };
}

static size_t slots_bytes(const struct backend *backend)
{
    return backend->options.n_slots * backend->footprint.slot_bytes;
}

static size_t pool_bytes(const struct backend *backend)
{
    return backend->options.n_pages * backend->footprint.page_bytes;
}

static void cpu_close(struct backend *backend)
{
    if (!backend)
        return;
    team_close(backend->team);
    weights_free(&backend->weights);
    host_unmap(backend->pool, pool_bytes(backend));
    host_unmap(backend->slots, slots_bytes(backend));
    host_unmap(backend->work, backend->footprint.work_bytes);
    free(backend);
}

static enum status start(struct backend *backend, struct error *err)
{
    const struct backend_options *options = &backend->options;
    TRY(host_map("the KV cache", pool_bytes(backend), false, &backend->pool, err));
    TRY(host_map("recurrent state", slots_bytes(backend), false, &backend->slots, err));
    TRY(host_map("activations", backend->footprint.work_bytes, false, &backend->work, err));
    place_arrays(backend);
    TRY(team_open(options->n_threads, &backend->team, err));
    TRY(weights_load(&backend->weights, backend->program, options->dtype, backend->team, options->n_threads,
                     err));
    compute_rates(backend);
    return STATUS_OK;
}

static enum status cpu_load(const struct program *program, const struct backend_options *options,
                            struct backend **backend, struct error *err)
{
    struct backend *made = malloc(sizeof *made);
    if (!made)
        return fail(err, STATUS_INTERNAL, "out of memory for the CPU back end");
    *made = (struct backend){
        .program = program,
        .options = *options,
        .footprint = cpu_measure(program, options),
        .kernels = options->portable ? kernels_portable() : fastest_kernels(),
    };
    enum status status = start(made, err);
    if (status)
        cpu_close(made);
    else
        *backend = made;
    return status;
}

static char *page_at(const struct backend *backend, uint32_t page)
{
    return backend->pool + page * backend->footprint.page_bytes;
}

static struct results *results_of(struct backend *backend, uint64_t step_number)
{
    return &backend->results[step_number % MAX_STEPS_IN_FLIGHT];
}

static void index_rows(struct backend *backend, const struct step *step)
{
    const struct pick_result *previous = results_of(backend, backend->n_submitted - 1)->picks;
    for (uint32_t row = 0; row < step->n_rows; row++) {
        int32_t token = step->tokens[row];
        backend->tokens[row] = token < 0 ? previous[~token].token : (uint32_t)token;
        backend->logits_row_of[row] = UINT32_MAX;
    }
    for (uint32_t i = 0; i < step->n_sequences; i++)
        for (uint32_t r = 0; r < step->sequences[i].n_rows; r++)
            backend->sequence_of[step->sequences[i].first_row + r] = i;

    backend->n_picked_rows = 0;
    for (uint32_t i = 0; i < step->n_picks; i++) {
        uint32_t row = step->picks[i].row;
        if (backend->logits_row_of[row] == UINT32_MAX) {
            backend->logits_row_of[row] = backend->n_picked_rows;
            backend->picked_rows[backend->n_picked_rows++] = row;
        }
    }
}

static void copy_task(void *argument, uint32_t index, uint32_t member)
{
    (void)member;
    const struct backend *backend = argument;
    struct step_copy copy = backend->step->copies[index];
    memcpy(page_at(backend, copy.to), page_at(backend, copy.from), backend->footprint.page_bytes);
}

static void pick_task(void *argument, uint32_t index, uint32_t member)
{
    struct backend *backend = argument;
    const struct step_pick *pick = &backend->step->picks[index];
    const struct scratch *scratch = &backend->scratch[member];
    struct picker picker = {
        .kernels = backend->kernels,
        .step = backend->step,
        .pick = pick,
        .n_vocab = backend->program->n_vocab,
        .row_token = backend->tokens[pick->row],
        .logits = backend->logits + (size_t)backend->logits_row_of[pick->row] * backend->program->n_vocab,
        .scores = scratch->scores,
        .odds = scratch->odds,
        .candidates = scratch->candidates,
    };
    struct results *results = results_of(backend, backend->n_submitted);
    results->picks[index] = pick_make(&picker, results->ranked);
}

static enum status run_op(struct backend *backend, const struct op *op, struct error *err)
{
    if (op->kind == OP_SUM)
        return run_sum(backend, op, err);
    if (op->kind == OP_GATHER)
        return run_gather(backend, op, err);
    if (op->kind == OP_NORM)
        return run_norm(backend, op, err);
    if (op->kind == OP_EMBED)
        run_embed(backend, op);
    else if (op->kind == OP_ATTEND)
        run_attend(backend, op);
    else if (op->kind == OP_CONV)
        run_conv(backend, op);
    else if (op->kind == OP_SCAN)
        run_scan(backend, op);
    else if (op->kind == OP_ACTIVATE)
        run_activate(backend, op);
    else
        run_product(backend, op);
    return op->kind == OP_HEAD && backend->program->share.n_ranks ? run_gather(backend, op, err) : STATUS_OK;
}

static enum status cpu_submit(struct backend *backend, const struct step *step, struct error *err)
{
    assert(backend->n_submitted - backend->n_waited < MAX_STEPS_IN_FLIGHT);
    const struct program *program = backend->program;
    backend->step = step;
    index_rows(backend, step);
    team_run(backend->team, copy_task, backend, step->n_copies);
    run_turns(backend);
    for (const struct op *op = program->ops; op < program->ops + program->n_ops; op++)
        TRY(run_op(backend, op, err));
    team_run(backend->team, pick_task, backend, step->n_picks);
    backend->step = NULL;
    backend->n_submitted++;
    return STATUS_OK;
}

static bool cpu_finished(struct backend *backend)
{
    (void)backend;
    return true;
}

static enum status cpu_wait(struct backend *backend, struct step_result *result, struct error *err)
{
    (void)err;
    assert(backend->n_waited < backend->n_submitted);
    const struct results *results = results_of(backend, backend->n_waited++);
    *result = (struct step_result){results->picks, results->ranked};
    return STATUS_OK;
}

static enum status cpu_save_pages(struct backend *backend, const uint32_t *pages, uint32_t n_pages, void *out,
                                  struct error *err)
{
    (void)err;
    size_t page_bytes = backend->footprint.page_bytes;
    for (size_t i = 0; i < n_pages; i++)
        memcpy((char *)out + i * page_bytes, page_at(backend, pages[i]), page_bytes);
    return STATUS_OK;
}

static enum status cpu_restore_pages(struct backend *backend, const uint32_t *pages, uint32_t n_pages,
                                     const void *in, struct error *err)
{
    (void)err;
    size_t page_bytes = backend->footprint.page_bytes;
    for (size_t i = 0; i < n_pages; i++)
        memcpy(page_at(backend, pages[i]), (const char *)in + i * page_bytes, page_bytes);
    return STATUS_OK;
}

static enum status cpu_save_slot(struct backend *backend, uint32_t slot, void *out, struct error *err)
{
    (void)err;
    memcpy(out, slot_at(backend, slot), backend->footprint.slot_bytes);
    return STATUS_OK;
}

static enum status cpu_restore_slot(struct backend *backend, uint32_t slot, const void *in, struct error *err)
{
    (void)err;
    memcpy(slot_at(backend, slot), in, backend->footprint.slot_bytes);
    return STATUS_OK;
}

static enum status cpu_inspect(struct backend *backend, enum buffer buffer, uint32_t n_rows, float *out,
                               struct error *err)
{
    (void)err;
    memcpy(out, backend->buffers[buffer], (size_t)n_rows * backend->program->widths[buffer] * sizeof *out);
    return STATUS_OK;
}

const struct backend_api cpu_backend = {
    .probe = cpu_probe,
    .measure = cpu_measure,
    .load = cpu_load,
    .submit = cpu_submit,
    .finished = cpu_finished,
    .wait = cpu_wait,
    .save_pages = cpu_save_pages,
    .restore_pages = cpu_restore_pages,
    .save_slot = cpu_save_slot,
    .restore_slot = cpu_restore_slot,
    .inspect = cpu_inspect,
    .close = cpu_close,
};
