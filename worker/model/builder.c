#include "model/builder.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "compute/nibbles.h"
#include "compute/noise.h"

enum { MAX_LAYER_TENSORS = 24 };

enum status builder_init(struct builder *builder, struct checkpoint *checkpoint, uint32_t n_layers,
                         struct error *err)
{
    uint32_t capacity = (n_layers + 1) * MAX_LAYER_TENSORS;
    *builder = (struct builder){
        .checkpoint = checkpoint,
        .capacity = capacity,
        .ops = calloc(capacity, sizeof *builder->ops),
        .weights = calloc(capacity, sizeof *builder->weights),
        .tensors = calloc(capacity, sizeof *builder->tensors),
        .cuts = calloc(capacity, sizeof(struct tensor *)),
        .quantised = calloc(capacity, sizeof *builder->quantised),
    };
    if (!builder->ops || !builder->weights || !builder->tensors || !builder->cuts || !builder->quantised)
        return fail(err, STATUS_INTERNAL, "out of memory describing %u layers", n_layers);
    return STATUS_OK;
}

void builder_free(struct builder *builder)
{
    for (uint32_t i = 0; i < builder->n_weights; i++)
        free(builder->cuts[i]);
    free(builder->cuts);
    for (uint32_t i = 0; i < builder->n_tensors; i++)
        free(builder->quantised[i].order);
    free(builder->quantised);
    free(builder->ops);
    free(builder->weights);
    free(builder->tensors);
}

/* A matrix keeps its input's variance, so the residual grows only with the root of the depth. */
static struct tensor random_tensor(enum role role, const uint64_t shape[2], uint32_t index)
{
    return (struct tensor){
        .n_values = role == ROLE_MATRIX ? shape[0] * shape[1] : shape[0],
        .seed = noise_bits(0, index),
        .center = role == ROLE_NORM ? 1.0f : 0.0f,
        .spread = role == ROLE_MATRIX ? sqrtf(3.0f / (float)shape[1]) : 0.1f,
    };
}

static enum status take_tensor(struct builder *builder, enum role role, const char *module,
                               const uint64_t shape[2], struct tensor *tensor)
{
    char name[256];
    snprintf(name, sizeof name, "%s%s", builder->prefix, module);
    struct quantised *quantised = &builder->quantised[tensor - builder->tensors];
    if (role == ROLE_MATRIX)
        TRY(quantised_take(builder->checkpoint, &builder->scheme, name, (uint32_t)shape[0],
                           (uint32_t)shape[1], quantised, &builder->failure));
    if (quantised->name) {
        *tensor = quantised->tensor;
        return STATUS_OK;
    }
    snprintf(name, sizeof name, "%s%s.%s", builder->prefix, module, role == ROLE_BIAS ? "bias" : "weight");
    return checkpoint_take(builder->checkpoint, name, NULL, shape, role == ROLE_MATRIX ? 2 : 1, tensor,
                           &builder->failure);
}

static enum weight_format format_of(const struct quantised *part)
{
    return part->name ? packing_format(part->codes.packing) : WEIGHT_PLAIN;
}

static const struct quantised *quantised_of(const struct builder *builder, const struct tensor *tensor)
{
    return &builder->quantised[tensor - builder->tensors];
}

/* The parts of one matrix must share a format and an order. */
static bool can_join(const struct quantised *parts, uint32_t n_parts, uint32_t n_inputs)
{
    for (uint32_t i = 1; i < n_parts; i++) {
        const uint32_t *order = parts[i].order;
        if (format_of(&parts[i]) != format_of(parts) || !order != !parts->order ||
            (order && memcmp(order, parts->order, n_inputs * sizeof *order) != 0))
            return false;
    }
    return true;
}

/* Of the parts' groups, the smallest divides the others. */
static void add_weight(struct builder *builder, struct weight weight)
{
    const struct quantised *parts = quantised_of(builder, weight.parts);
    weight.format = format_of(parts);
    weight.order = parts->order;
    weight.group = parts->codes.scale_cols;
    for (uint32_t i = 1; i < weight.n_parts; i++)
        weight.group = MIN(weight.group, parts[i].codes.scale_cols);
    builder->weights[builder->n_weights++] = weight;
}

static void add_apart(struct builder *builder, const struct module *modules, const struct tensor *parts,
                      uint32_t n_inputs)
{
    for (; modules->name; modules++, parts++) {
        if (modules->n_outputs % WORD_NIBBLES && !builder->failure.code)
            error_set(
                &builder->failure, STATUS_UNSUPPORTED,
                "%s%s has %u outputs, and needs a multiple of 8 because it and its neighbours differ in type "
                "or g_idx",
                builder->prefix, modules->name, modules->n_outputs);
        add_weight(
            builder,
            (struct weight){.n_rows = modules->n_outputs, .n_cols = n_inputs, .n_parts = 1, .parts = parts});
    }
}

const struct weight *builder_weight(struct builder *builder, enum role role, const struct module *modules,
                                    uint32_t n_inputs)
{
    const struct tensor *parts = builder->tensors + builder->n_tensors;
    uint32_t n_parts = 0, n_outputs = 0;
    for (; modules[n_parts].name; n_parts++) {
        assert(builder->n_tensors < builder->capacity);
        struct tensor *tensor = &builder->tensors[builder->n_tensors++];
        uint64_t shape[2] = {modules[n_parts].n_outputs, n_inputs};
        if (!builder->checkpoint)
            *tensor = random_tensor(role, shape, builder->n_tensors);
        else if (!builder->failure.code)
            take_tensor(builder, role, modules[n_parts].name, shape, tensor);
        n_outputs += modules[n_parts].n_outputs;
    }
    const struct weight *first = &builder->weights[builder->n_weights];
    if (can_join(quantised_of(builder, parts), n_parts, n_inputs))
        add_weight(builder, (struct weight){
                                .n_rows = role == ROLE_MATRIX ? n_outputs : 1,
                                .n_cols = role == ROLE_MATRIX ? n_inputs : n_outputs,
                                .n_parts = n_parts,
                                .parts = parts,
                            });
    else
        add_apart(builder, modules, parts, n_inputs);
    return first;
}

const struct weight *builder_parameter(struct builder *builder, struct parameter parameter)
{
    uint32_t n_dims = 0, n_values = 1;
    for (; n_dims < 3 && parameter.shape[n_dims]; n_dims++)
        n_values *= (uint32_t)parameter.shape[n_dims];
    char name[256];
    snprintf(name, sizeof name, "%s%s", builder->prefix, parameter.name);

    assert(builder->n_tensors < builder->capacity);
    struct tensor *tensor = &builder->tensors[builder->n_tensors++];
    if (!builder->checkpoint)
        *tensor = (struct tensor){.n_values = n_values,
                                  .seed = noise_bits(0, builder->n_tensors),
                                  .center = parameter.center,
                                  .spread = parameter.spread};
    else if (!builder->failure.code)
        checkpoint_take(builder->checkpoint, name, NULL, parameter.shape, n_dims, tensor, &builder->failure);
    struct weight *weight = &builder->weights[builder->n_weights++];
    *weight = (struct weight){.n_rows = 1, .n_cols = n_values, .n_parts = 1, .parts = tensor};
    return weight;
}

/* Values [first, first + n_values) of a stored tensor; whole rows, if it is quantised. */
static struct tensor cut_tensor(struct tensor whole, uint64_t first, uint64_t n_values)
{
    if (whole.codes)
        whole.first_row = (uint32_t)(first / (whole.n_values / whole.codes->n_rows));
    else
        whole.offset_bytes += first * dtype_bytes(whole.dtype);
    whole.n_values = n_values;
    return whole;
}

void builder_deinterleave(struct builder *builder, const struct weight *weight, const uint32_t runs[3])
{
    if (!builder->checkpoint || builder->failure.code)
        return;
    if (weight->parts->codes && (runs[0] | runs[1] | runs[2]) % WORD_NIBBLES) {
        error_set(&builder->failure, STATUS_UNSUPPORTED,
                  "%s interleaves runs of %u, %u and %u outputs, which must be multiples of 8",
                  quantised_of(builder, weight->parts)->name, runs[0], runs[1], runs[2]);
        return;
    }
    uint64_t output_values = weight->n_rows == 1 ? 1 : weight->n_cols;
    uint64_t period = (runs[0] + runs[1] + runs[2]) * output_values, start = 0;
    uint64_t n_repeats = weight->parts->n_values / period;
    ptrdiff_t index = weight - builder->weights;
    struct tensor *parts = builder->cuts[index] = calloc(3 * n_repeats, sizeof *parts);
    if (!parts) {
        error_set(&builder->failure, STATUS_INTERNAL, "out of memory describing %s", builder->prefix);
        return;
    }
    for (uint32_t run = 0; run < 3; start += runs[run++] * output_values)
        for (uint64_t i = 0; i < n_repeats; i++)
            parts[run * n_repeats + i] =
                cut_tensor(*weight->parts, i * period + start, runs[run] * output_values);
    builder->weights[index].n_parts = (uint32_t)(3 * n_repeats);
    builder->weights[index].parts = parts;
}

void builder_op(struct builder *builder, struct op op)
{
    assert(builder->n_ops < builder->capacity);
    builder->ops[builder->n_ops++] = op;
}

/* --quantize decides; without it, random weights take the first of the config's ways. */
static enum status quantise_on_load(const struct builder *builder, const struct op *op, struct weight *weight,
                                    struct error *err)
{
    uint32_t n_cols = weight->n_cols;
    struct way way = builder->scheme.ways[0];
    if (builder->quantize == WEIGHT_FP8)
        way = (struct way){.packing = PACKING_FP8};
    else if (builder->quantize == WEIGHT_INT4)
        way = (struct way){.packing = PACKING_ROWS,
                           .group = n_cols % 128 == 0  ? 128
                                    : n_cols % 64 == 0 ? 64
                                                       : 32};
    weight->format = packing_format(way.packing);
    weight->group = way_group(way, n_cols);
    if (weight->format == WEIGHT_INT4 && n_cols % WORD_NIBBLES)
        return fail(
            err, STATUS_UNSUPPORTED,
            "int4 needs widths that are multiples of 8, and a %s matrix has %u inputs; try --quantize fp8",
            op_name(op->kind), n_cols);
    return STATUS_OK;
}

/* Back ends read the embedding and Mamba's dt_proj as plain values only. */
static enum status settle_formats(struct builder *builder, struct error *err)
{
    if (builder->quantize != WEIGHT_PLAIN && builder->scheme.n_ways)
        return fail(err, STATUS_INVALID,
                    "--quantize %s is for plain weights, and this checkpoint is already quantised",
                    weight_format_name(builder->quantize));
    bool quantises = builder->quantize != WEIGHT_PLAIN || (!builder->checkpoint && builder->scheme.n_ways);
    for (const struct op *op = builder->ops; op < builder->ops + builder->n_ops; op++) {
        if (!op->matrix || op->kind == OP_HEAD)
            continue;
        struct weight *weight = &builder->weights[op->matrix - builder->weights];
        bool is_product = op->kind == OP_LINEAR || op->kind == OP_GATED || op->kind == OP_PROJECT;
        if (!is_product && weight->format != WEIGHT_PLAIN)
            return fail(err, STATUS_UNSUPPORTED,
                        "%s: %s is quantised, and the %s op takes only plain weights", weight->parts->path,
                        quantised_of(builder, weight->parts)->name, op_name(op->kind));
        if (is_product && quantises)
            TRY(quantise_on_load(builder, op, weight, err));
    }
    return STATUS_OK;
}

enum status builder_finish(struct builder *builder, struct program *program, struct error *err)
{
    if (builder->failure.code) {
        *err = builder->failure;
        return err->code;
    }
    TRY(settle_formats(builder, err));
    program->n_ops = builder->n_ops;
    program->ops = builder->ops;
    program->n_weights = builder->n_weights;
    program->weights = builder->weights;
    return builder->checkpoint ? checkpoint_check_all_taken(builder->checkpoint, err) : STATUS_OK;
}
