#include "trial.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>

#include "base/size.h"
#include "script.h"

/* clang-format off */
const struct subject trial_subjects[] = {
    /* name                 cuda  portable eager  brief closed */
    {"cpu portable f32",    false,  true, false, false, false, DTYPE_F32},
    {"cuda bf16",            true, false, false, false, false, DTYPE_BF16},
    {"cuda f16",             true, false, false, false, false, DTYPE_F16},
    {"cuda f32",             true, false, false, false, false, DTYPE_F32},
    {"cuda eager bf16",      true, false,  true, false, false, DTYPE_BF16},
    {"cuda portable bf16",   true,  true, false, false, false, DTYPE_BF16},
    {"cuda portable f16",    true,  true,  true, false, false, DTYPE_F16},
    {"cuda closed bf16",     true, false, false, false,  true, DTYPE_BF16},
    {"cuda brief bf16",      true, false,  true,  true, false, DTYPE_BF16},
    {"cuda brief f32",       true,  true,  true,  true, false, DTYPE_F32},
};

/* The rows that each sequence adds in each step. Sequences 1 to 3 have windows; 4 and up fork from 0. */
static const uint16_t long_steps[][SCRIPT_SEQUENCES] = {
    {1}, {1, 1}, {5, 2, 1}, {9, 30, 60, 17}, {1, 1, 1}, {1, 131, 3, 300}, {1, 1, 1, 1}, {280, 1, 1, 40}, {1},
    {599}, {570, 20}, {0, 0, 0, 1}, {1}, {1, 1, 1, 1}, {20}, {3, 2, 2}, {1, 1, 1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1, 1, 1},
    {1, 1, 1, 1, 1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}, {0, 0, 7, 0, 33, 1, 2},
};
static const uint16_t brief_steps[][SCRIPT_SEQUENCES] = {{1}, {0, 135}, {2, 1, 9}, {1, 1, 1, 1, 1}};
/* clang-format on */

const size_t n_trial_subjects = COUNT_OF(trial_subjects);

/* Errors are relative to a row's length, and counted in roundings of the type. The first product may be off
 * by two, and what follows from it by eight. */
static const double roundings[] = {[DTYPE_F32] = 2.5e-6, [DTYPE_F16] = 0x1p-11, [DTYPE_BF16] = 0x1p-8};

static bool has_fp8(const struct draft *draft)
{
    for (uint32_t i = 0; i < draft->program.n_weights; i++)
        if (draft->weights[i].format == WEIGHT_FP8)
            return true;
    return false;
}

/* Large steps round their inputs to FP8, and that stays in the KV cache for the steps after. */
static double bound_of(const struct subject *subject, const struct draft *draft, int buffer, uint32_t n_rows,
                       uint32_t n_most_rows)
{
    bool is_first = buffer == (int)draft->ops[1].out;
    bool has_fp8_inputs = has_fp8(draft) && subject->is_cuda && !subject->portable &&
                          subject->dtype != DTYPE_F32 && (is_first ? n_rows : n_most_rows) > 16;
    double rounding = roundings[subject->dtype] + (has_fp8_inputs ? 0x1p-5 : 0) +
                      (draft->kv_int8 && !is_first ? 0x1p-8 : 0);
    return (is_first ? 2 : 8) * rounding;
}

/* The largest relative error of a row, or NaN. */
static double buffer_error(struct rig *rig, enum buffer buffer, uint32_t n_rows, uint32_t width)
{
    float *values[N_SIDES];
    for (int side = 0; side < N_SIDES; side++) {
        values[side] = test_malloc((size_t)n_rows * width * sizeof(float));
        assert_ok(rig->apis[side]->inspect(rig->backends[side], buffer, n_rows, values[side], &err));
    }
    double worst = 0;
    for (size_t row = 0; row < n_rows && !isnan(worst); row++) {
        double wrong = 0, whole = 0;
        for (size_t i = row * width; i < (row + 1) * width; i++) {
            wrong += pow(values[SUBJECT][i] - values[ORACLE][i], 2);
            whole += pow(values[ORACLE][i], 2);
        }
        if (!(sqrt(wrong / whole) <= worst))
            worst = sqrt(wrong / whole);
    }
    test_free(values[ORACLE]);
    test_free(values[SUBJECT]);
    return worst;
}

/* The largest error of a pick's log-probability, in units of the logits' spread, which is about 1. */
static double pick_error(const struct rig *rig, uint32_t n_picks)
{
    double worst = 0;
    for (uint32_t i = 0; i < n_picks; i++) {
        const struct pick_result *got = &rig->results[SUBJECT].picks[i],
                                 *want = &rig->results[ORACLE].picks[i];
        if (got->outcome != PICK_DONE || got->token != want->token || isnan(got->logprob - want->logprob))
            return NAN;
        worst = fmax(worst, fabsf(got->logprob - want->logprob));
    }
    return worst;
}

/* Pages and slots survive a trip to the host, with another's contents in their place meanwhile. */
static void swap_twice(struct rig *rig, const struct thread *thread)
{
    const struct backend_api *api = rig->apis[SUBJECT];
    struct backend *backend = rig->backends[SUBJECT];
    const struct footprint *size = &rig->footprints[SUBJECT];
    const uint32_t *pages = thread->pages;
    char *saved = test_malloc(2 * MAX(size->page_bytes, size->slot_bytes));
    for (int i = 0; i < 2 && size->page_bytes; i++) {
        assert_ok(api->save_pages(backend, pages, 2, saved, &err));
        assert_ok(api->restore_pages(backend, (uint32_t[]){pages[1], pages[0]}, 2, saved, &err));
    }
    for (int i = 0; i < 2 && size->slot_bytes; i++) {
        for (uint32_t slot = 0; slot < 2; slot++)
            assert_ok(api->save_slot(backend, slot, saved + slot * size->slot_bytes, &err));
        for (uint32_t slot = 0; slot < 2; slot++)
            assert_ok(api->restore_slot(backend, 1 - slot, saved + slot * size->slot_bytes, &err));
    }
    test_free(saved);
}

static void write_step(struct script *script, const uint16_t *n_rows)
{
    script_begin_step(script);
    for (uint32_t t = 4; t < SCRIPT_SEQUENCES; t++)
        if (n_rows[t] && script->threads[t].n_cached == 0)
            script_fork(script, 0, t);
    for (uint32_t t = 0; t < SCRIPT_SEQUENCES; t++)
        if (n_rows[t])
            script_extend(script, t, n_rows[t]);
}

/* The largest of a step's errors, each as a share of its bound. */
static double compare_step(struct rig *rig, const struct subject *subject, const struct draft *draft,
                           const struct step *step, uint32_t n_most_rows)
{
    static const char *const names[] = {"residual", "qkv",    "attended",  "ffn",
                                        "ungated",  "inner",  "convolved", "selection",
                                        "scanned",  "normed", "gathered",  "logprob"};
    _Static_assert(COUNT_OF(names) == N_BUFFERS + 1, "a buffer lacks its name");
    double worst = 0;
    for (int b = subject->is_closed ? N_BUFFERS : 0; b <= N_BUFFERS; b++) {
        /* A back end may or may not norm Falcon-Mamba's selection in place. */
        if ((b < N_BUFFERS && draft->program.widths[b] == 0) ||
            (b == BUFFER_SELECTION && draft->program.recurrence.norms_selection))
            continue;
        double error = b < N_BUFFERS ? buffer_error(rig, b, step->n_rows, draft->program.widths[b])
                                     : pick_error(rig, step->n_picks);
        double bound = bound_of(subject, draft, b, step->n_rows, n_most_rows);
        if (!(error <= bound))
            print_error("%u rows of %u sequences: %s is off by %g, past %g\n", step->n_rows,
                        step->n_sequences, names[b], error, bound);
        worst = isnan(error) ? INFINITY : fmax(worst, error / bound);
    }
    return worst;
}

bool trial_agrees(const struct subject *subject, const char *name, const struct draft *draft)
{
    if (getenv("CASES") && fnmatch(getenv("CASES"), name, FNM_EXTMATCH))
        return true;
    struct rig rig;
    struct script script = {.n_vocab = draft->program.n_vocab, .attends = draft->program.n_kv_layers > 0};
    if (script.attends) {
        script.threads[1] = (struct thread){.window = 40, .sinks = 4};
        script.threads[2] = (struct thread){.window = 33};
        script.threads[3] = (struct thread){.window = 290, .sinks = 19};
    }
    struct step_limits limits = script_limits;
    limits.n_rows = subject->is_brief ? 135 : limits.n_rows;
    rig_open(&rig, subject, draft, &limits, SCRIPT_PAGES);

    double worst = 0;
    uint32_t n_most_rows = 0;
    size_t n_steps = subject->is_brief ? COUNT_OF(brief_steps) : COUNT_OF(long_steps);
    for (size_t i = 0; i < n_steps && worst <= 1; i++) {
        write_step(&script, subject->is_brief ? brief_steps[i] : long_steps[i]);
        rig_submit(&rig, &script.step);
        rig_wait(&rig);
        n_most_rows = MAX(n_most_rows, script.step.n_rows);
        worst = fmax(worst, compare_step(&rig, subject, draft, &script.step, n_most_rows));
        if (i == COUNT_OF(long_steps) / 2)
            swap_twice(&rig, &script.threads[0]);
    }
    rig_close(&rig);
    print_message("%-34s %4.0f%% of the bound\n", name, 100 * worst);
    return worst <= 1;
}
