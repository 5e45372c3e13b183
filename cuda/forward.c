#include "forward.h"

#include <math.h>
#include <nvtx3/nvToolsExt.h>

#include "check.h"
#include "collective.h"
#include "kernels/product.h"
#include "kernels/rows.h"
#include "multiply.h"
#include "recur.h"

static void embed(const struct backend *backend, const struct op *op, const struct plan *plan)
{
    const struct work *work = &backend->work;
    struct launch first = backend->on;
    first.dependent = false; /* so that every later kernel may read older KV before its wait */
    launch_embed(&first, &(struct embed_args){
                             .rows = plan->rows,
                             .chosen = work->chosen,
                             .table = weight_address(backend, op->matrix),
                             .frequencies = work->frequencies,
                             .n_rows = plan->size.n_rows,
                             .dim = op->matrix->n_cols,
                             .first_token = backend->program->share.first_token,
                             .n_tokens = op->matrix->n_rows,
                             .n_pairs = backend->program->rope.n_pairs,
                             .scale = op->scale,
                             .magnitude = backend->program->rope.magnitude,
                             .tokens = work->tokens,
                             .residual = work->buffers[BUFFER_RESIDUAL],
                             .angles = work->angles,
                         });
}

static void attend(const struct backend *backend, const struct op *op, const struct plan *plan)
{
    const struct program *program = backend->program;
    const struct work *work = &backend->work;
    struct attend_args args = {
        .qkv = work->buffers[op->in],
        .angles = work->angles,
        .q_gain = weight_address(backend, op->q_norm),
        .k_gain = weight_address(backend, op->k_norm),
        .rows = plan->rows,
        .items = plan->prefill_items,
        .pages = plan->pages,
        .n_rows = plan->size.n_rows,
        .n_items = plan->size.n_prefill_items,
        .n_heads = program->n_heads,
        .n_kv_heads = program->n_kv_heads,
        .head_dim = program->head_dim,
        .n_pairs = op->rotates ? program->rope.n_pairs : 0,
        .reach = op->window ? op->window : UINT32_MAX,
        .epsilon = program->norm_epsilon,
        .scale_log2 = op->scale * (float)M_LOG2E,
        .is_int8 = backend->options.kv_int8,
        .cache = pool_layer(&backend->pool, op->kv_layer),
        .queries = work->queries,
        .partials = work->partials,
        .weights = work->partial_weights,
        .tickets = work->tickets + 1,
        .n_claimed = work->tickets,
        .out = work->buffers[op->out],
    };
    if (backend->tiling.is_plain) {
        launch_attend_plain(&backend->on, &args);
        return;
    }
    if (args.n_items > 0) {
        launch_attend_prepare(&backend->on, &args);
        launch_attend_prefill(&backend->on, &args);
    }
    args.items = plan->decode_items;
    args.n_items = plan->size.n_decode_items;
    if (args.n_items > 0)
        launch_attend_decode(&backend->on, &args);
}

static struct pick_args pick_args(const struct backend *backend, const struct lane *lane,
                                  const struct plan *plan)
{
    const struct work *work = &backend->work;
    return (struct pick_args){
        .n_picks = plan->n_picks,
        .n_grid_picks = plan->size.n_picks,
        .picks = plan->picks,
        .edits = plan->edits,
        .bans = plan->bans,
        .rows = plan->rows,
        .tokens = work->tokens,
        .n_vocab = backend->program->n_vocab,
        .stride = work->logits_stride,
        .logits = work->logits,
        .scores = work->scores,
        .states = work->pick_states,
        .chunks = work->pick_chunks,
        .chosen = work->chosen,
        .results = lane->results,
        .ranked = lane->ranked,
    };
}

static enum status run_op(struct backend *backend, const struct lane *lane, const struct plan *plan,
                          const struct op *op, struct error *err)
{
    if (op->kind == OP_EMBED) {
        embed(backend, op, plan);
    } else if (op->kind == OP_ATTEND) {
        attend(backend, op, plan);
    } else if (op->kind == OP_CONV) {
        recur_convolve(backend, op, plan);
    } else if (op->kind == OP_SCAN) {
        TRY(recur_scan(backend, op, plan, err));
    } else if (op->kind == OP_ACTIVATE) {
        launch_gate(&backend->on, backend->work.buffers[op->in], NULL, plan->size.n_rows,
                    backend->program->widths[op->out], backend->work.buffers[op->out]);
    } else if (op->kind == OP_SUM || op->kind == OP_GATHER || op->kind == OP_NORM) {
        TRY(collective_run(backend, op, plan->size.n_rows, err));
    } else if (op->kind != OP_HEAD) {
        TRY(multiply(backend, op, NULL, plan->size.n_rows, err));
    } else if (plan->size.n_picks > 0) {
        TRY(multiply(backend, op, plan->pick_rows, plan->size.n_picks, err));
        if (backend->collective)
            TRY(collective_run(backend, op, plan->size.n_picks, err));
        struct pick_args args = pick_args(backend, lane, plan);
        launch_pick_survey(&backend->on, &args);
    }
    return cuda_status(cudaGetLastError(), op_name(op->kind), err);
}

static enum status run_ops(struct backend *backend, const struct lane *lane, const struct plan *plan,
                           const struct op *first, const struct op *end, struct error *err)
{
    enum status status = STATUS_OK;
    bool may_depend = backend->on.dependent;
    for (const struct op *op = first; op < end && !status; op++) {
        nvtxRangePushA(op_name(op->kind));
        status = run_op(backend, lane, plan, op, err);
        nvtxRangePop();
        /* In a graph, NCCL may end with a node that is no kernel, and that cannot be overlapped. */
        backend->on.dependent = may_depend && op->kind != OP_SUM;
    }
    backend->on.dependent = may_depend;
    return status;
}

/* The last op in which rows meet, or after which a sequence remembers anything. */
static const struct op *last_mixing(const struct program *program)
{
    const struct op *op = program->ops + program->n_ops - 1;
    while (op > program->ops && op->kind != OP_ATTEND && op->kind != OP_SCAN)
        op--;
    return op;
}

static void keep_picked(const struct backend *backend, const struct plan *plan, enum buffer buffer)
{
    launch_keep_rows(backend->on.stream, backend->work.buffers[buffer],
                     buffer_row_bytes(backend->program, buffer, backend->on.dtype), plan->pick_rows,
                     plan->size.n_picks, backend->work.spare);
}

/* Past the last mixing op only the picked rows matter, which spares a prefill most of a layer. */
enum status forward_run(struct backend *backend, const struct lane *lane, const struct plan *plan,
                        struct error *err)
{
    const struct program *program = backend->program;
    const struct op *mixing = last_mixing(program), *end = program->ops + program->n_ops;
    if (backend->options.inspected || plan->size.n_rows < plan->size.n_picks + 2 * PRODUCT_MAX_ROWS)
        return run_ops(backend, lane, plan, program->ops, end, err);

    TRY(run_ops(backend, lane, plan, program->ops, mixing + 1, err));
    if (plan->size.n_picks == 0)
        return STATUS_OK;
    keep_picked(backend, plan, BUFFER_RESIDUAL);
    if (mixing->out != BUFFER_RESIDUAL)
        keep_picked(backend, plan, mixing->out);
    struct plan picked = *plan;
    picked.size.n_rows = plan->size.n_picks;
    picked.pick_rows = NULL;
    return run_ops(backend, lane, &picked, mixing + 1, end, err);
}

void forward_finish_picks(const struct backend *backend, const struct lane *lane, const struct plan *plan,
                          const struct step *step)
{
    struct pick_args args = pick_args(backend, lane, plan);
    args.n_grid_picks = step->n_picks;
    launch_pick_finish(&backend->on, &args, step->picks);
}
