/* Every op of an attention layer, on awkward shapes and in every storage format, against the CPU back end. */
#include <math.h>

#include "base/size.h"
#include "trial.h"

enum { BIASES = 1, HEAD_NORMS = 2, KV_INT8 = 4, REORDERED = 8, APART = 16 };

struct shape {
    const char *name;
    uint32_t hidden, n_heads, n_kv_heads, head_dim, n_pairs, ffn, n_vocab, window, extras;
    enum weight_format format;
    uint32_t group; /* 0 for whole rows */
};

/* clang-format off */
static const struct shape shapes[] = {
    /* name                       hidden heads kv head pairs  ffn vocab window extras                 format      group */
    {"nine heads over three",        576,  9,  3,  64,  32,  328, 1001,   0, 0,                       WEIGHT_PLAIN,  0},
    {"seven to a group",             200, 14,  2, 128,  64, 2600,  777,   0, BIASES,                  WEIGHT_PLAIN,  0},
    {"a crowd of heads",              56, 64, 64,  32,  16,   24,   60,   0, 0,                       WEIGHT_PLAIN,  0},
    {"a crowd of int8 heads",         56, 32, 32,  32,  16,   24,   60,   0, KV_INT8,                 WEIGHT_PLAIN,  0},
    {"one to a group, normed",       136,  3,  3, 128,  64,   72, 4500,   0, HEAD_NORMS,              WEIGHT_PLAIN,  0},
    {"heads of 80, windowed",       2120,  4,  2,  80,  40,   40,   50, 100, BIASES | HEAD_NORMS,     WEIGHT_PLAIN,  0},
    {"part of 96 turns",              64,  2,  1,  96,  24,  104, 4097,   0, 0,                       WEIGHT_PLAIN,  0},
    {"heads of 256",                  72,  6,  2, 256, 128,   56,  300,   0, HEAD_NORMS,              WEIGHT_PLAIN,  0},
    {"two decode blocks a group",     88, 11,  1,  32,   0,   24,  123,   0, BIASES,                  WEIGHT_PLAIN,  0},
    {"nothing divides",               67,  3,  1,  18,   7,   45,  333,  37, BIASES | HEAD_NORMS,     WEIGHT_PLAIN,  0},
    {"int4 by 128, int8 heads",      128,  4,  1, 128,  64, 4224, 4500,   0, KV_INT8,                 WEIGHT_INT4, 128},
    {"int4 by 32, reordered",         96,  2,  2,  80,  40,  160,  301,   0, REORDERED | KV_INT8,     WEIGHT_INT4,  32},
    {"int4 by 64",                   192,  3,  3,  64,  32,  320,   77,  50, BIASES,                  WEIGHT_INT4,  64},
    {"int4 by 64, a wide gate",      192,  1,  1,  64,  32, 4288,   48,   0, BIASES,                  WEIGHT_INT4,  64},
    {"int4 by row, int8 odd heads",   72,  4,  1,  18,   9,   96,   99,   0, BIASES | KV_INT8,        WEIGHT_INT4,   0},
    {"FP8 by row, int8 heads",       208,  3,  1,  64,  32, 2320, 1008,   0, BIASES | KV_INT8,        WEIGHT_FP8,    0},
    {"FP8 by row, long sums",         64,  1,  1,  64,  32,14336,   48,   0, 0,                       WEIGHT_FP8,    0},
    {"FP8 by block",                 256,  2,  1, 128,  64,  384,  512,   0, 0,                       WEIGHT_FP8,  128},
    {"FP8, plain and int4 apart",    192,  6,  3,  24,  12,  112,   64,   0, BIASES | APART,          WEIGHT_FP8,    0},
    {"int4, FP8 blocks, plain apart",256,  3,  3,  40,  20,  176,   64,   0, APART,                   WEIGHT_INT4, 128},
    {"FP8 edge blocks, int8 of 256", 208,  2,  1, 256, 128,  131,   45,   0, HEAD_NORMS | KV_INT8,    WEIGHT_FP8,  128},
};
/* clang-format on */

/* A LINEAR for each part of `out`, and each in the next format. A list of widths ends with 0. */
static void draft_apart(struct draft *draft, enum buffer out, const uint32_t *widths)
{
    enum weight_format usual = draft->format;
    draft->program.widths[out] = 0;
    for (; *widths; widths++) {
        struct op op = draft_product(draft, OP_LINEAR, BUFFER_RESIDUAL, out, *widths);
        op.first_output = draft->program.widths[out];
        draft_op(draft, op);
        draft->program.widths[out] += *widths;
        draft->format = (draft->format + 1) % (WEIGHT_FP8 + 1);
    }
    draft->format = usual;
}

static void draft_qkv(struct draft *draft, const struct shape *s)
{
    uint32_t q = s->n_heads * s->head_dim, kv = s->n_kv_heads * s->head_dim;
    draft->program.widths[BUFFER_QKV] = q + 2 * kv;
    if (s->extras & APART)
        draft_apart(draft, BUFFER_QKV, (uint32_t[]){q, kv, kv, 0});
    else
        draft_op(draft, draft_product(draft, OP_LINEAR, BUFFER_RESIDUAL, BUFFER_QKV, q + 2 * kv));
}

static void draft_ffn(struct draft *draft, const struct shape *s)
{
    if (s->extras & APART) {
        draft_apart(draft, BUFFER_UNGATED, (uint32_t[]){s->ffn, s->ffn, 0});
        draft_op(draft, (struct op){.kind = OP_ACTIVATE, .in = BUFFER_UNGATED, .out = BUFFER_FFN});
    } else {
        draft_op(draft, draft_product(draft, OP_GATED, BUFFER_RESIDUAL, BUFFER_FFN, 2 * s->ffn));
    }
    draft_op(draft, draft_product(draft, OP_PROJECT, BUFFER_FFN, BUFFER_RESIDUAL, s->hidden));
}

/* A closed back end spares the rows that nobody picks what follows the last attention, so it gets a second.
 */
static void draft_layer(struct draft *draft, const struct shape *s, bool is_closed)
{
    struct program *program = &draft->program;
    draft_begin(draft, s->n_vocab, s->hidden);
    draft->format = s->format;
    draft->group = s->group;
    draft->has_biases = s->extras & BIASES;
    draft->is_reordered = s->extras & REORDERED;
    draft->kv_int8 = s->extras & KV_INT8;
    program->n_kv_layers = 2;
    program->widths[BUFFER_ATTENDED] = s->n_heads * s->head_dim;
    program->widths[BUFFER_FFN] = s->ffn;
    program->n_heads = s->n_heads;
    program->n_kv_heads = s->n_kv_heads;
    program->head_dim = s->head_dim;
    program->rope.n_pairs = s->n_pairs;
    program->rope.magnitude = 1.1f;
    for (uint32_t i = 0; i < s->n_pairs; i++)
        draft->frequencies[i] = pow(10000, -(double)i / s->n_pairs);

    draft_qkv(draft, s);
    const struct op *attend = &draft->ops[program->n_ops];
    draft_op(
        draft,
        (struct op){.kind = OP_ATTEND,
                    .in = BUFFER_QKV,
                    .out = BUFFER_ATTENDED,
                    .scale = 1 / sqrtf((float)s->head_dim),
                    .q_norm = s->extras & HEAD_NORMS ? draft_weight(draft, 1, s->head_dim, 1, 0.5f) : NULL,
                    .k_norm = s->extras & HEAD_NORMS ? draft_weight(draft, 1, s->head_dim, 1, 0.5f) : NULL,
                    .kv_layer = 1,
                    .window = s->window,
                    .rotates = s->n_pairs > 0});
    draft_op(draft, draft_product(draft, OP_PROJECT, BUFFER_ATTENDED, BUFFER_RESIDUAL, s->hidden));
    draft_ffn(draft, s);
    if (is_closed) {
        struct op again = attend[0];
        again.kv_layer = 0;
        draft_op(draft, again);
        draft_op(draft, attend[1]);
    }
    draft_op(draft, draft_product(draft, OP_HEAD, BUFFER_RESIDUAL, BUFFER_RESIDUAL, s->n_vocab));
}

static void every_op_agrees(void **state)
{
    const struct subject *subject = *state;
    size_t n_agreeing = 0;
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct draft draft;
        draft_layer(&draft, &shapes[i], subject->is_closed);
        n_agreeing += trial_agrees(subject, shapes[i].name, &draft);
    }
    assert_int_equal(n_agreeing, COUNT_OF(shapes));
}

int main(int argc, char **argv)
{
    return rig_main(argc, argv, every_op_agrees, trial_subjects, n_trial_subjects);
}
