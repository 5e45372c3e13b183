#include "model/stack.h"

#include <stdio.h>

struct stack {
    const struct config *config;
    const struct module_names *names;
    struct builder *builder;
    struct program *program;
};

#define ONE_MODULE(name, n_outputs) ((struct module[]){{name, n_outputs}, {0}})

/* Names from here on are those inside a layer, or inside one of its modules if `module` is not empty. */
static void enter(const struct stack *stack, uint32_t layer, const char *module)
{
    snprintf(stack->builder->prefix, sizeof stack->builder->prefix, "%s.%u.%s%s", stack->names->layers, layer,
             module, module[0] ? "." : "");
}

static const struct weight *norm(const struct stack *stack, const char *name, uint32_t width)
{
    return builder_weight(stack->builder, ROLE_NORM, ONE_MODULE(name, width), 0);
}

/* Does what `op` would, with a LINEAR for each module. Their matrices follow one another from op.matrix. */
static void add_each_product(const struct stack *stack, struct op op, const struct module *modules,
                             bool has_bias)
{
    struct op linear = op;
    linear.kind = OP_LINEAR;
    linear.out = op.kind == OP_GATED ? BUFFER_UNGATED : op.out;
    for (; modules->name; modules++, linear.matrix++) {
        const struct module *own = ONE_MODULE(modules->name, modules->n_outputs);
        linear.bias = has_bias ? builder_weight(stack->builder, ROLE_BIAS, own, 0) : NULL;
        builder_op(stack->builder, linear);
        linear.first_output += modules->n_outputs;
    }
    if (op.kind == OP_GATED) {
        stack->program->widths[BUFFER_UNGATED] = linear.first_output;
        builder_op(stack->builder, (struct op){.kind = OP_ACTIVATE, .in = BUFFER_UNGATED, .out = op.out});
    }
}

/* Adds `op` with the matrix of `modules`, and their bias if they have one. */
static struct op add_product(const struct stack *stack, struct op op, const struct module *modules,
                             bool has_bias)
{
    op.matrix = builder_weight(stack->builder, ROLE_MATRIX, modules, stack->program->widths[op.in]);
    op.scale = op.kind == OP_PROJECT ? stack->config->residual_scale : 1;
    bool are_apart = op.matrix->n_parts == 1 && modules[1].name;
    if (are_apart) {
        add_each_product(stack, op, modules, has_bias);
        return op;
    }
    op.bias = has_bias ? builder_weight(stack->builder, ROLE_BIAS, modules, 0) : NULL;
    builder_op(stack->builder, op);
    return op;
}

/* ---- Attention and the feed-forward block ---- */

static void add_qkv(const struct stack *stack)
{
    const struct config *config = stack->config;
    const char *const *names = stack->names->qkv;
    uint32_t q = config->n_heads * config->head_dim, kv = config->n_kv_heads * config->head_dim;
    struct module modules[] = {{names[0], names[1] ? q : q + 2 * kv}, {names[1], kv}, {names[2], kv}, {0}};

    struct op linear = {.kind = OP_LINEAR, .in = BUFFER_RESIDUAL, .out = BUFFER_QKV};
    linear.norm = norm(stack, stack->names->mixer_norm, config->hidden);
    linear = add_product(stack, linear, modules, config->qkv_bias);
    if (stack->names->interleaves_qkv) {
        uint32_t runs[] = {q / config->n_kv_heads, config->head_dim, config->head_dim};
        builder_deinterleave(stack->builder, linear.matrix, runs);
        if (linear.bias)
            builder_deinterleave(stack->builder, linear.bias, runs);
    }
}

static void add_attention(const struct stack *stack, const struct layer_config *layer)
{
    const struct config *config = stack->config;
    add_qkv(stack);

    struct op attend = {.kind = OP_ATTEND, .in = BUFFER_QKV, .out = BUFFER_ATTENDED};
    attend.scale = config->attention_scale;
    attend.kv_layer = stack->program->n_kv_layers++;
    attend.window = layer->window;
    attend.rotates = layer->rotates;
    if (config->norms_heads) {
        attend.q_norm = norm(stack, "self_attn.q_norm", config->head_dim);
        attend.k_norm = norm(stack, "self_attn.k_norm", config->head_dim);
    }
    builder_op(stack->builder, attend);

    struct op project = {.kind = OP_PROJECT, .in = BUFFER_ATTENDED, .out = BUFFER_RESIDUAL};
    add_product(stack, project, ONE_MODULE(stack->names->output, config->hidden), config->output_bias);
}

static void add_ffn(const struct stack *stack)
{
    const struct config *config = stack->config;
    const struct module_names *names = stack->names;
    struct module gate_up[] = {
        {names->gate, names->up ? config->ffn : 2 * config->ffn}, {names->up, config->ffn}, {0}};

    struct op gated = {.kind = OP_GATED, .in = BUFFER_RESIDUAL, .out = BUFFER_FFN};
    struct op project = {.kind = OP_PROJECT, .in = BUFFER_FFN, .out = BUFFER_RESIDUAL};
    gated.norm = norm(stack, names->ffn_norm, config->hidden);

    add_product(stack, gated, gate_up, config->ffn_bias);
    add_product(stack, project, ONE_MODULE(names->down, config->hidden), config->ffn_bias);
}

/* ---- A Mamba mixer ---- */

static void add_conv(const struct stack *stack, uint32_t state_layer)
{
    const struct recurrence *r = &stack->config->recurrence;
    struct op conv = {
        .kind = OP_CONV, .in = BUFFER_INNER, .out = BUFFER_CONVOLVED, .state_layer = state_layer};
    conv.taps = builder_parameter(
        stack->builder, (struct parameter){"conv1d.weight", {r->n_conv, 1, r->conv_width}, 0, 0.8f});
    if (stack->config->conv_bias)
        conv.bias = builder_weight(stack->builder, ROLE_BIAS, ONE_MODULE("conv1d", r->n_conv), 0);
    builder_op(stack->builder, conv);
}

/* Random values give rates and time steps near those that training starts from. */
static void add_scan(const struct stack *stack, uint32_t state_layer)
{
    const struct recurrence *r = &stack->config->recurrence;
    struct builder *builder = stack->builder;
    struct op scan = {
        .kind = OP_SCAN, .in = BUFFER_CONVOLVED, .out = BUFFER_SCANNED, .state_layer = state_layer};
    if (!r->head_dim) {
        struct op select = {.kind = OP_LINEAR, .in = BUFFER_CONVOLVED, .out = BUFFER_SELECTION};
        add_product(stack, select, ONE_MODULE("x_proj", stack->program->widths[BUFFER_SELECTION]), false);
        scan.matrix = builder_weight(builder, ROLE_MATRIX, ONE_MODULE("dt_proj", r->n_inner), r->dt_rank);
    }
    uint32_t n_steps = r->head_dim ? r->n_inner / r->head_dim : r->n_inner;
    scan.bias = builder_parameter(
        builder, (struct parameter){r->head_dim ? "dt_bias" : "dt_proj.bias", {n_steps}, -4.5f, 2});
    scan.a_log = builder_parameter(
        builder, (struct parameter){"A_log", {n_steps, r->head_dim ? 0 : r->n_state}, 1.4f, 1.4f});
    scan.skip = builder_parameter(builder, (struct parameter){"D", {n_steps}, 1, 0.1f});
    builder_op(builder, scan);
}

static void add_mamba(const struct stack *stack, uint32_t layer)
{
    const struct config *config = stack->config;
    uint32_t state_layer = stack->program->recurrence.n_layers++;
    struct op linear = {.kind = OP_LINEAR, .in = BUFFER_RESIDUAL, .out = BUFFER_INNER};
    struct op project = {.kind = OP_PROJECT, .in = BUFFER_SCANNED, .out = BUFFER_RESIDUAL};
    linear.norm = norm(stack, stack->names->mixer_norm, config->hidden);

    enter(stack, layer, stack->names->mamba);
    add_product(stack, linear, ONE_MODULE("in_proj", stack->program->widths[BUFFER_INNER]),
                config->mamba_bias);
    add_conv(stack, state_layer);
    add_scan(stack, state_layer);
    if (config->recurrence.head_dim)
        project.norm = norm(stack, "norm", config->recurrence.n_inner);
    add_product(stack, project, ONE_MODULE("out_proj", config->hidden), config->mamba_bias);
    enter(stack, layer, "");
}

/* ---- The whole ---- */

/* All but the ops, the weights and the counts of layers. */
static struct program describe(const struct config *config)
{
    const struct recurrence *r = &config->recurrence;
    return (struct program){
        .widths =
            {
                [BUFFER_RESIDUAL] = config->hidden,
                [BUFFER_QKV] = (config->n_heads + 2 * config->n_kv_heads) * config->head_dim,
                [BUFFER_ATTENDED] = config->n_heads * config->head_dim,
                [BUFFER_FFN] = config->ffn,
                [BUFFER_INNER] = r->n_inner + r->n_conv + (r->head_dim ? r->n_inner / r->head_dim : 0),
                [BUFFER_CONVOLVED] = r->n_conv,
                [BUFFER_SELECTION] = r->head_dim ? 0 : r->dt_rank + 2 * r->n_state,
                [BUFFER_SCANNED] = r->n_inner,
            },
        .n_vocab = config->n_vocab,
        .norm_epsilon = config->norm_epsilon,
        .n_heads = config->n_heads,
        .n_kv_heads = config->n_kv_heads,
        .head_dim = config->head_dim,
        .rope = {config->rope.n_pairs, config->rope.frequencies, config->rope.magnitude},
        .recurrence = *r,
    };
}

static bool is_stored(const struct stack *stack, const char *module)
{
    const struct checkpoint *checkpoint = stack->builder->checkpoint;
    return module && checkpoint && quantised_or_plain_exists(checkpoint, module);
}

static const struct weight *vocabulary_matrix(const struct stack *stack, const char *name)
{
    return builder_weight(stack->builder, ROLE_MATRIX, ONE_MODULE(name, stack->config->n_vocab),
                          stack->config->hidden);
}

enum status stack_build(const struct config *config, struct builder *builder, struct program *program,
                        struct error *err)
{
    const struct module_names *names = config->names;
    struct stack stack = {config, names, builder, program};
    *program = describe(config);

    /* As in transformers, a tied pair may be stored under either name; stored under both, it is not tied. */
    const char *embedding = is_stored(&stack, names->old_embedding) ? names->old_embedding : names->embedding;
    bool stores_head = is_stored(&stack, names->head);
    bool tied = config->tied && !(stores_head && is_stored(&stack, embedding));

    struct op embed = {.kind = OP_EMBED, .out = BUFFER_RESIDUAL, .scale = config->embedding_scale};
    embed.matrix = vocabulary_matrix(&stack, tied && stores_head ? names->head : embedding);
    builder_op(builder, embed);

    for (uint32_t layer = 0; layer < config->n_layers; layer++) {
        enter(&stack, layer, "");
        if (config->layers[layer].is_mamba)
            add_mamba(&stack, layer);
        else
            add_attention(&stack, &config->layers[layer]);
        if (config->ffn)
            add_ffn(&stack);
    }
    builder->prefix[0] = '\0';

    struct op head = {.kind = OP_HEAD, .in = BUFFER_RESIDUAL, .scale = config->logit_scale};
    head.norm = norm(&stack, names->final_norm, config->hidden);
    head.matrix = tied ? embed.matrix : vocabulary_matrix(&stack, names->head);
    builder_op(builder, head);
    return builder_finish(builder, program, err);
}
