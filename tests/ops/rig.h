/* rig.h - a back end under test beside the CPU oracle, both loaded with one small random program. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include "compute/backend.h"

#undef fail /* cmocka has its own */
#include <cmocka.h>

/* A way to run a program that must agree with the CPU back end's fast path. */
struct subject {
    const char *name;
    bool is_cuda, portable, eager, is_brief;
    bool is_closed; /* runs as in a worker, so only its picks can be compared */
    enum dtype dtype;
};

/* Runs `test` once for each subject, which it gets as its state. An argument to the program is a pattern for
 * the names of those to run. */
int rig_main(int argc, char **argv, CMUnitTestFunction test, const struct subject *subjects,
             size_t n_subjects);

struct draft {
    struct program program;
    struct op ops[13];
    struct weight weights[28];
    struct tensor parts[28][2];
    double frequencies[128];
    uint32_t orders[28][256];

    /* How draft_product() makes its weights. */
    enum weight_format format;
    uint32_t group; /* 0 for whole rows */
    bool has_biases, is_reordered;

    bool kv_int8;
};

void draft_begin(struct draft *draft, uint32_t n_vocab, uint32_t hidden);
const struct weight *draft_weight(struct draft *draft, uint32_t n_rows, uint32_t n_cols, float center,
                                  float spread);

/* An op with a matrix of n_rows, and a norm if it reads the residual. */
struct op draft_product(struct draft *draft, enum op_kind kind, enum buffer in, enum buffer out,
                        uint32_t n_rows);
void draft_op(struct draft *draft, struct op op);

enum { ORACLE, SUBJECT, N_SIDES };

struct rig {
    const struct backend_api *apis[N_SIDES];
    struct backend *backends[N_SIDES];
    struct footprint footprints[N_SIDES];
    struct step_result results[N_SIDES];
};

/* Every page and slot starts as NaN. Skips the test, with the reason, if the subject's device is not there.
 */
void rig_open(struct rig *rig, const struct subject *subject, const struct draft *draft,
              const struct step_limits *limits, uint32_t n_pages);
void rig_close(struct rig *rig);
void rig_submit(struct rig *rig, const struct step *step);
void rig_wait(struct rig *rig);

#define assert_ok(call)                                                                                      \
    do {                                                                                                     \
        struct error err;                                                                                    \
        if (call)                                                                                            \
            fail_msg("%s", err.message);                                                                     \
    } while (0)
