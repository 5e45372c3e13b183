#include "ranks/shard.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "compute/peers.h"
#include "ranks/cut.h"

/* Padded widths are multiples of these, which the fastest products need. */
enum { PLAIN_UNIT = 8, PACKED_UNIT = 32 };

enum { MOST_OPS_FOR_ONE = 3 };

/* ---- Which counts divide a model ---- */

/* Heads are divided evenly. The groups that share keys, or B and C, are divided or else repeated. */
static bool divides_heads(uint32_t n_heads, uint32_t n_groups, uint32_t n_ranks)
{
    return n_heads % n_ranks == 0 && (n_groups % n_ranks == 0 || n_ranks % n_groups == 0);
}

static bool divides(const struct program *whole, uint32_t n_ranks)
{
    const struct recurrence *r = &whole->recurrence;
    if (whole->n_kv_layers && !divides_heads(whole->n_heads, whole->n_kv_heads, n_ranks))
        return false;
    if (r->n_layers && r->head_dim)
        return divides_heads(r->n_inner / r->head_dim, r->n_groups, n_ranks);
    return !r->n_layers ||
           (r->n_inner % n_ranks == 0 && r->n_inner > n_ranks); /* one row would be a vector */
}

static enum status refuse(const struct program *whole, uint32_t n_ranks, struct error *err)
{
    const struct recurrence *r = &whole->recurrence;
    char attention[64] = "", mixer[64] = "", counts[4 * MAX_RANKS] = "1";
    if (whole->n_kv_layers)
        snprintf(attention, sizeof attention, "%u query heads on %u KV heads%s", whole->n_heads,
                 whole->n_kv_heads, r->n_layers ? " and " : "");
    if (r->n_layers && r->head_dim)
        snprintf(mixer, sizeof mixer, "%u Mamba heads in %u groups", r->n_inner / r->head_dim, r->n_groups);
    else if (r->n_layers)
        snprintf(mixer, sizeof mixer, "%u Mamba channels", r->n_inner);
    for (uint32_t n = 2; n <= MAX_RANKS; n++)
        if (divides(whole, n))
            snprintf(counts + strlen(counts), sizeof counts - strlen(counts), ", %u", n);
    return fail(err, STATUS_INVALID, "%u ranks cannot divide %s%s; the counts that can are %s", n_ranks,
                attention, mixer, counts);
}

/* ---- The share's sizes ---- */

static uint32_t ffn_unit(const struct program *whole)
{
    uint32_t unit = PLAIN_UNIT;
    for (const struct op *op = whole->ops; op < whole->ops + whole->n_ops; op++)
        if (op->in == BUFFER_FFN && op->matrix->format != WEIGHT_PLAIN)
            unit = MAX(unit, op->matrix->group < op->matrix->n_cols ? op->matrix->group : PACKED_UNIT);
    return unit;
}

static uint32_t tokens_each(const struct program *whole, uint32_t n_ranks)
{
    return MIN(ROUND_UP(DIV_UP(whole->n_vocab, n_ranks), PLAIN_UNIT), whole->n_vocab);
}

static void size_mixer(struct program *own, uint32_t n_ranks)
{
    struct recurrence *r = &own->recurrence;
    r->n_inner /= n_ranks;
    r->n_groups = DIV_UP(r->n_groups, n_ranks);
    r->n_conv = r->n_inner + (r->head_dim ? 2 * r->n_groups * r->n_state : 0);
    r->z_column = r->head_dim ? 0 : r->n_inner;
    r->conv_column = r->head_dim ? r->n_inner : 0;
    r->dt_column = r->head_dim ? r->n_inner + r->n_conv : 0;
    own->widths[BUFFER_INNER] = r->n_inner + r->n_conv + (r->head_dim ? r->n_inner / r->head_dim : 0);
    own->widths[BUFFER_CONVOLVED] = r->n_conv;
    own->widths[BUFFER_SCANNED] = r->n_inner;
}

/* All but the ops and the weights. */
static struct program size_share(const struct program *whole, uint32_t rank, uint32_t n_ranks)
{
    struct program own = *whole;
    own.share = (struct share){rank, n_ranks, rank * tokens_each(whole, n_ranks), whole->recurrence.n_groups};
    uint32_t unit = ffn_unit(whole);
    own.widths[BUFFER_FFN] = ROUND_UP(DIV_UP(whole->widths[BUFFER_FFN], n_ranks), unit);
    if (own.widths[BUFFER_UNGATED])
        own.widths[BUFFER_UNGATED] = 2 * own.widths[BUFFER_FFN];
    if (own.n_kv_layers) {
        own.n_heads /= n_ranks;
        own.n_kv_heads = DIV_UP(own.n_kv_heads, n_ranks);
        own.widths[BUFFER_QKV] = (own.n_heads + 2 * own.n_kv_heads) * own.head_dim;
        own.widths[BUFFER_ATTENDED] = own.n_heads * own.head_dim;
    }
    if (own.recurrence.n_layers)
        size_mixer(&own, n_ranks);
    return own;
}

/* ---- Which of the whole's columns a buffer holds ---- */

struct sharder {
    const struct program *whole;
    struct shard *shard;
    struct program *own;
    struct tensor *next_part;
    uint32_t next_output; /* where the last op that filled part of a buffer left off */
};

/* This rank's among n_items of `size` columns each, which start at `first`. Too few items are repeated. */
static struct run even_run(const struct sharder *sharder, uint32_t first, uint32_t n_items, uint32_t size)
{
    const struct share *share = &sharder->own->share;
    uint32_t count = DIV_UP(n_items, share->n_ranks) * size;
    return (struct run){first + share->rank * n_items / share->n_ranks * size, count, count};
}

/* This rank's `count` among n_cols, which start at `first`. */
static struct run padded_run(const struct sharder *sharder, uint32_t first, uint32_t n_cols, uint32_t count)
{
    uint32_t n_before = MIN(sharder->own->share.rank * count, n_cols);
    return (struct run){first + n_before, count, MIN(count, n_cols - n_before)};
}

static struct runs qkv_runs(const struct sharder *sharder)
{
    const struct program *whole = sharder->whole;
    uint32_t keys = whole->n_heads * whole->head_dim, values = keys + whole->n_kv_heads * whole->head_dim;
    return (struct runs){{even_run(sharder, 0, whole->n_heads, whole->head_dim),
                          even_run(sharder, keys, whole->n_kv_heads, whole->head_dim),
                          even_run(sharder, values, whole->n_kv_heads, whole->head_dim)}};
}

/* x, B and C, from `first` on. Mamba-1 has no groups, so its list ends after x. */
static struct runs convolved_runs(const struct sharder *sharder, uint32_t first)
{
    const struct recurrence *r = &sharder->whole->recurrence;
    uint32_t n_groups = r->head_dim ? r->n_groups : 0, b = first + r->n_inner, c = b + n_groups * r->n_state;
    return (struct runs){{even_run(sharder, first, r->n_inner, 1), even_run(sharder, b, n_groups, r->n_state),
                          even_run(sharder, c, n_groups, r->n_state)}};
}

static struct runs inner_runs(const struct sharder *sharder)
{
    const struct recurrence *r = &sharder->whole->recurrence;
    struct runs convolved = convolved_runs(sharder, r->conv_column);
    struct run z = even_run(sharder, r->z_column, r->n_inner, 1);
    if (!r->head_dim)
        return (struct runs){{convolved.at[0], z}};
    return (struct runs){{z, convolved.at[0], convolved.at[1], convolved.at[2],
                          even_run(sharder, r->dt_column, r->n_inner / r->head_dim, 1)}};
}

static struct runs gated_runs(const struct sharder *sharder)
{
    uint32_t n_cols = sharder->whole->widths[BUFFER_FFN], count = sharder->own->widths[BUFFER_FFN];
    return (struct runs){{padded_run(sharder, 0, n_cols, count), padded_run(sharder, n_cols, n_cols, count)}};
}

/* Whether a LINEAR makes only Q, K or V, or only the gates or the ups. */
static bool fills_part(const struct program *program, const struct op *op)
{
    return op->kind == OP_LINEAR && op->matrix && op->matrix->n_rows < program->widths[op->out];
}

static struct runs part_runs(const struct sharder *sharder, const struct op *op)
{
    uint32_t n_outputs = op->matrix->n_rows, head_dim = sharder->whole->head_dim;
    if (op->out == BUFFER_QKV)
        return (struct runs){{even_run(sharder, 0, n_outputs / head_dim, head_dim)}};
    return (struct runs){{padded_run(sharder, 0, n_outputs, sharder->own->widths[BUFFER_FFN])}};
}

/* ---- Ops ---- */

/* Weights keep their places in the list, so those that are tied stay so. */
static void replace(struct sharder *sharder, const struct weight *whole, struct weight cut)
{
    sharder->shard->weights[whole - sharder->whole->weights] = cut;
    sharder->next_part += cut.n_parts;
}

static void keep_outputs(struct sharder *sharder, const struct weight *whole, uint32_t n_outputs,
                         struct runs runs)
{
    if (whole)
        replace(sharder, whole, cut_outputs(whole, n_outputs, runs, sharder->next_part));
}

/* Takes an op whose weights are the whole program's. */
static void emit(struct sharder *sharder, struct op op)
{
    const struct weight **weights[] = {&op.norm,   &op.matrix, &op.bias,  &op.q_norm,
                                       &op.k_norm, &op.taps,   &op.a_log, &op.skip};
    for (size_t i = 0; i < COUNT_OF(weights); i++)
        if (*weights[i])
            *weights[i] = sharder->shard->weights + (*weights[i] - sharder->whole->weights);
    sharder->shard->ops[sharder->own->n_ops++] = op;
}

static void emit_sum(struct sharder *sharder, enum buffer buffer)
{
    emit(sharder, (struct op){.kind = OP_SUM, .in = buffer, .out = buffer});
}

/* A product that reads a divided buffer. Rank 0 alone adds the bias and the residual. Where the matrix cannot
 * be cut, every rank holds all of it and gathers its input instead. */
static void emit_joining(struct sharder *sharder, struct op op)
{
    struct program *own = sharder->own;
    uint32_t n_inputs = op.matrix->n_cols, width = own->widths[op.in];
    struct run inputs = padded_run(sharder, 0, n_inputs, width);
    bool is_cut = cut_suits_inputs(op.matrix, width);

    keep_outputs(sharder, op.norm, n_inputs, (struct runs){{inputs}});
    if (op.norm && (!is_cut || own->share.n_norm_runs < own->share.n_ranks)) {
        own->widths[BUFFER_NORMED] = width;
        emit(sharder, (struct op){.kind = OP_NORM, .in = op.in, .out = BUFFER_NORMED, .norm = op.norm});
        op.in = BUFFER_NORMED;
        op.norm = NULL;
    }
    if (!is_cut) {
        own->widths[BUFFER_GATHERED] = MAX(own->widths[BUFFER_GATHERED], n_inputs);
        emit(sharder,
             (struct op){.kind = OP_GATHER, .in = op.in, .out = BUFFER_GATHERED, .n_gathered = n_inputs});
        op.in = BUFFER_GATHERED;
        emit(sharder, op);
        return;
    }
    replace(sharder, op.matrix, cut_inputs(op.matrix, inputs, sharder->next_part));
    op.overwrites = own->share.rank > 0;
    if (op.overwrites && op.bias) /* zeros, so that footprints stay equal */
        keep_outputs(sharder, op.bias, op.matrix->n_rows, (struct runs){{{.count = op.matrix->n_rows}}});
    emit(sharder, op);
    emit_sum(sharder, op.out);
}

/* Any other op with weights makes some of the whole's outputs, from whole inputs. */
static void cut_op(struct sharder *sharder, const struct op *op)
{
    const struct program *whole = sharder->whole;
    const struct recurrence *r = &whole->recurrence;
    uint32_t n_outputs = op->matrix ? op->matrix->n_rows : r->n_conv;
    struct runs runs;
    if (op->kind == OP_EMBED || op->kind == OP_HEAD) {
        runs = (struct runs){
            {padded_run(sharder, 0, n_outputs, tokens_each(whole, sharder->own->share.n_ranks))}};
    } else if (op->kind == OP_SCAN) {
        n_outputs = r->n_inner / MAX(r->head_dim, 1);
        runs = (struct runs){{even_run(sharder, 0, n_outputs, 1)}};
    } else if (op->kind == OP_CONV) {
        runs = convolved_runs(sharder, 0);
    } else if (op->kind == OP_GATED) {
        runs = gated_runs(sharder);
    } else if (fills_part(whole, op)) {
        runs = part_runs(sharder, op);
    } else {
        runs = op->out == BUFFER_QKV ? qkv_runs(sharder) : inner_runs(sharder);
    }
    const struct weight *weights[] = {op->matrix, op->bias, op->taps, op->a_log, op->skip};
    for (size_t i = 0; i < COUNT_OF(weights); i++)
        keep_outputs(sharder, weights[i], n_outputs, runs);
}

static void shard_op(struct sharder *sharder, const struct op *op)
{
    if (op->kind == OP_PROJECT || (op->kind == OP_LINEAR && op->in != BUFFER_RESIDUAL)) {
        emit_joining(sharder, *op);
        return;
    }
    if (op->kind != OP_ATTEND && op->kind != OP_ACTIVATE)
        cut_op(sharder, op);
    struct op own = *op;
    if (fills_part(sharder->whole, op)) {
        own.first_output = op->first_output ? sharder->next_output : 0;
        sharder->next_output = own.first_output + part_runs(sharder, op).at[0].count;
    }
    emit(sharder, own);
    if (op->kind == OP_EMBED)
        emit_sum(sharder, BUFFER_RESIDUAL);
}

static enum status check_parts(const struct program *own, struct error *err)
{
    for (const struct op *op = own->ops; op < own->ops + own->n_ops; op++)
        if (fills_part(own, op) && op->matrix->n_rows % PLAIN_UNIT)
            return fail(
                err, STATUS_UNSUPPORTED,
                "%u ranks leave each %u outputs of Q, K or V, which differ in type or g_idx and so need "
                "a multiple of 8",
                own->share.n_ranks, op->matrix->n_rows);
    return STATUS_OK;
}

enum status shard_make(struct shard *shard, const struct program *whole, uint32_t rank, uint32_t n_ranks,
                       struct error *err)
{
    *shard = (struct shard){0};
    if (!divides(whole, n_ranks))
        return refuse(whole, n_ranks, err);
    size_t n_parts = cut_max_parts(whole->ops[0].matrix); /* a tied embedding is cut twice */
    for (uint32_t i = 0; i < whole->n_weights; i++)
        n_parts += cut_max_parts(&whole->weights[i]);
    shard->ops = calloc((size_t)whole->n_ops * MOST_OPS_FOR_ONE, sizeof *shard->ops);
    shard->weights = calloc(whole->n_weights + 1, sizeof *shard->weights);
    shard->parts = calloc(n_parts, sizeof *shard->parts);
    if (!shard->ops || !shard->weights || !shard->parts)
        return fail(err, STATUS_INTERNAL, "out of memory dividing the model");
    memcpy(shard->weights, whole->weights, whole->n_weights * sizeof *shard->weights);

    shard->program = size_share(whole, rank, n_ranks);
    shard->program.n_ops = 0;
    shard->program.ops = shard->ops;
    shard->program.weights = shard->weights;
    struct sharder sharder = {whole, shard, &shard->program, shard->parts, 0};
    for (uint32_t i = 0; i < whole->n_ops; i++)
        shard_op(&sharder, &whole->ops[i]);
    return check_parts(&shard->program, err);
}

void shard_free(struct shard *shard)
{
    free(shard->ops);
    free(shard->weights);
    free(shard->parts);
}
