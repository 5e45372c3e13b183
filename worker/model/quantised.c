#include "model/quantised.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "compute/nibbles.h"
#include "compute/widen.h"

struct source {
    struct checkpoint *checkpoint;
    const char *module;
    uint32_t n_rows, n_cols;
    struct quantised *out;
};

struct name {
    char text[256];
};

static struct name name_of(const char *module, const char *suffix)
{
    struct name name;
    snprintf(name.text, sizeof name.text, "%s.%s", module, suffix);
    return name;
}

static const struct stored_tensor *find(const struct source *source, const char *suffix)
{
    return checkpoint_find(source->checkpoint, name_of(source->module, suffix).text);
}

/* A vector has 0 columns. */
static enum status take(const struct source *source, const char *suffix, const char *type, uint64_t n_rows,
                        uint64_t n_cols, struct tensor *tensor, struct error *err)
{
    return checkpoint_take(source->checkpoint, name_of(source->module, suffix).text, type,
                           (uint64_t[]){n_rows, n_cols}, n_cols ? 2 : 1, tensor, err);
}

/* For a tensor whose shape is known to be right, or does not matter. */
static enum status take_as_it_is(const struct source *source, const struct stored_tensor *stored,
                                 const char *type, struct tensor *tensor, struct error *err)
{
    return checkpoint_take(source->checkpoint, stored->name, type, stored->shape, stored->n_dims, tensor,
                           err);
}

/* Reads a small tensor whole. The caller frees `*values`, even after a failure. */
static enum status read_whole(const struct stored_tensor *stored, void **values, struct error *err)
{
    *values = malloc(stored->n_bytes + 1);
    if (!*values)
        return fail(err, STATUS_INTERNAL, "out of memory reading %s", stored->name);
    enum status status =
        read_exactly(stored->data.fd, stored->data.offset_bytes, stored->n_bytes, *values, err);
    if (status)
        error_prefix(err, "%s", stored->data.path);
    return status;
}

/* A counting sort, where every group's place is known beforehand. `n_placed` starts zeroed. */
static enum status sort_inputs(const struct source *source, const struct stored_tensor *stored,
                               const int32_t *group_of, bool is_needed, uint32_t *n_placed, struct error *err)
{
    uint32_t n_cols = source->n_cols, size = source->out->codes.scale_cols;
    bool is_sorted = true, is_unset = true; /* compressed-tensors fills an unused one with -1 */
    for (uint32_t k = 0; k < n_cols; k++) {
        is_sorted &= group_of[k] == (int32_t)(k / size);
        is_unset &= group_of[k] == -1;
    }
    if (is_sorted || (is_unset && !is_needed))
        return STATUS_OK;
    uint32_t *order = source->out->order = malloc(n_cols * sizeof *order);
    if (!order)
        return fail(err, STATUS_INTERNAL, "out of memory reading %s", stored->name);
    for (uint32_t k = 0; k < n_cols; k++) {
        uint32_t group = (uint32_t)group_of[k];
        if (group >= DIV_UP(n_cols, size))
            return fail(err, STATUS_INVALID, "%s: %s puts input %u in group %d, and there are %u groups",
                        stored->data.path, stored->name, k, group_of[k], DIV_UP(n_cols, size));
        if (n_placed[group] == MIN(size, n_cols - group * size))
            return fail(err, STATUS_UNSUPPORTED, "%s: %s puts more than %u inputs in group %u",
                        stored->data.path, stored->name, n_placed[group], group);
        order[group * size + n_placed[group]++] = k;
    }
    return STATUS_OK;
}

/* Every way takes an order that is there, and has_order demands one. A row of one group has no use for it. */
static enum status take_order(const struct source *source, struct way way, struct error *err)
{
    const char *suffix = way.packing == PACKING_ROWS ? "weight_g_idx" : "g_idx";
    bool is_needed = way.has_order && source->out->codes.scale_cols < source->n_cols;
    if (!is_needed && !find(source, suffix))
        return STATUS_OK;
    TRY(take(source, suffix, "I32", source->n_cols, 0, &(struct tensor){0}, err));
    const struct stored_tensor *stored = find(source, suffix);
    void *group_of = NULL;
    uint32_t *n_placed = calloc(source->n_cols, sizeof *n_placed);
    enum status status = n_placed ? read_whole(stored, &group_of, err)
                                  : fail(err, STATUS_INTERNAL, "out of memory reading %s", stored->name);
    if (!status)
        status = sort_inputs(source, stored, group_of, is_needed, n_placed, err);
    free(group_of);
    free(n_placed);
    return status;
}

/* AutoGPTQ gave every module a bias, of zeros where the model has none. Any other is left for the model. */
static enum status take_zero_bias(const struct source *source, struct error *err)
{
    const struct stored_tensor *bias = find(source, "bias");
    if (!bias || !bias->is_float || bias->data.n_values != source->n_rows)
        return STATUS_OK;
    void *values;
    enum status status = read_whole(bias, &values, err);
    bool is_zero = !status;
    for (size_t i = 0; i < source->n_rows && is_zero; i++)
        is_zero = value_load(bias->data.dtype, values, i) == 0;
    free(values);
    return is_zero ? take_as_it_is(source, bias, NULL, &(struct tensor){0}, err) : status;
}

static const char *scales_suffix(const struct source *source, struct way way)
{
    if (way.packing == PACKING_FP8 && (way.scales_divide || find(source, "weight_scale_inv")))
        return "weight_scale_inv";
    return packing_is_by_input(way.packing) ? "scales" : "weight_scale";
}

static enum status take_awq_or_gptq(const struct source *source, struct way way, struct error *err)
{
    struct quantised *out = source->out;
    uint32_t n_rows = source->n_rows, n_cols = source->n_cols,
             n_groups = DIV_UP(n_cols, out->codes.scale_cols);
    if (out->codes.packing == PACKING_AWQ)
        TRY(take(source, "qweight", "I32", n_cols, n_rows / WORD_NIBBLES, &out->tensor, err));
    else
        TRY(take(source, "qweight", "I32", n_cols / WORD_NIBBLES, n_rows, &out->tensor, err));
    TRY(take(source, scales_suffix(source, way), NULL, n_groups, n_rows, &out->codes.scales, err));
    TRY(take(source, "qzeros", "I32", n_groups, DIV_UP(n_rows, WORD_NIBBLES), &out->codes.zeros, err));
    if (out->codes.packing == PACKING_AWQ)
        return STATUS_OK;
    TRY(take_zero_bias(source, err));
    return take_order(source, way, err);
}

static enum status take_rows(const struct source *source, struct way way, struct error *err)
{
    struct quantised *out = source->out;
    uint32_t n_rows = source->n_rows, n_groups = DIV_UP(source->n_cols, out->codes.scale_cols);
    TRY(take(source, "weight_packed", "I32", n_rows, source->n_cols / WORD_NIBBLES, &out->tensor, err));
    TRY(take(source, scales_suffix(source, way), NULL, n_rows, n_groups, &out->codes.scales, err));
    if (way.has_zeros)
        TRY(take(source, "weight_zero_point", "I32", DIV_UP(n_rows, WORD_NIBBLES), n_groups,
                 &out->codes.zeros, err));
    const struct stored_tensor *shape = find(source, "weight_shape"); /* it repeats the config */
    if (shape)
        TRY(take(source, "weight_shape", shape->type, 2, 0, &(struct tensor){0}, err));
    return take_order(source, way, err);
}

/* A stored scale of the inputs is not needed: where they are rounded at all, each row gets its own. */
static enum status take_fp8(const struct source *source, struct way way, struct error *err)
{
    struct stored_codes *codes = &source->out->codes;
    const char *suffix = scales_suffix(source, way);
    const struct stored_tensor *scales = find(source, suffix), *input_scale = find(source, "input_scale");
    if (!input_scale)
        input_scale = find(source, "activation_scale");
    TRY(take(source, "weight", "F8_E4M3", source->n_rows, source->n_cols, &source->out->tensor, err));
    if (input_scale)
        TRY(take_as_it_is(source, input_scale, NULL, &(struct tensor){0}, err));

    bool is_by_tensor = scales && scales->data.n_values == 1;
    bool is_by_row = scales && scales->data.n_values == source->n_rows && scales->shape[0] == source->n_rows;
    if (is_by_tensor || is_by_row) {
        codes->scale_rows = is_by_row ? 1 : source->n_rows;
        codes->scale_cols = source->n_cols;
        return take_as_it_is(source, scales, NULL, &codes->scales, err);
    }
    codes->scale_rows = way.group ? SCHEME_FP8_BLOCK : 1;
    return take(source, suffix, NULL, DIV_UP(source->n_rows, codes->scale_rows),
                DIV_UP(source->n_cols, codes->scale_cols), &codes->scales, err);
}

static const struct stored_tensor *find_codes(const struct source *source, enum packing packing)
{
    if (packing != PACKING_FP8)
        return find(source, packing == PACKING_ROWS ? "weight_packed" : "qweight");
    const struct stored_tensor *weight = find(source, "weight");
    return weight && !weight->is_float ? weight : NULL;
}

/* A scheme's ways are told apart by a module's scales and zeros. */
static bool fits(const struct source *source, struct way way)
{
    const struct stored_tensor *scales = find(source, scales_suffix(source, way));
    uint32_t n_groups = DIV_UP(source->n_cols, way_group(way, source->n_cols));
    if (!scales)
        return false;
    if (packing_is_by_input(way.packing))
        return scales->shape[0] == n_groups;
    uint32_t n_down =
        way.packing == PACKING_FP8 && way.group ? DIV_UP(source->n_rows, SCHEME_FP8_BLOCK) : source->n_rows;
    return scales->shape[0] == n_down && scales->shape[1] == n_groups &&
           way.has_zeros == (find(source, "weight_zero_point") != NULL);
}

/* Of those that fit, one that demands no order. Where none fits, one that names the right codes explains why
 * not. NULL if the module has no codes. */
static const struct way *choose_way(const struct source *source, const struct scheme *scheme)
{
    const struct way *chosen = NULL;
    for (const struct way *way = scheme->ways; way < scheme->ways + scheme->n_ways; way++) {
        if (!find_codes(source, way->packing))
            continue;
        if (fits(source, *way) && !way->has_order)
            return way;
        if (!chosen || fits(source, *way))
            chosen = way;
    }
    return chosen;
}

static const struct stored_tensor *find_int4_codes(const struct checkpoint *checkpoint, const char *module)
{
    const struct stored_tensor *codes = checkpoint_find(checkpoint, name_of(module, "qweight").text);
    return codes ? codes : checkpoint_find(checkpoint, name_of(module, "weight_packed").text);
}

bool quantised_or_plain_exists(const struct checkpoint *checkpoint, const char *module)
{
    return checkpoint_find(checkpoint, name_of(module, "weight").text) || find_int4_codes(checkpoint, module);
}

enum status quantised_take(struct checkpoint *checkpoint, const struct scheme *scheme, const char *module,
                           uint32_t n_rows, uint32_t n_cols, struct quantised *out, struct error *err)
{
    struct source source = {checkpoint, module, n_rows, n_cols, out};
    const struct way *way = choose_way(&source, scheme);
    const struct stored_tensor *codes =
        way ? find_codes(&source, way->packing) : find_int4_codes(checkpoint, module);
    if (!codes)
        return STATUS_OK;
    if (!way)
        return fail(err, STATUS_INVALID, "%s holds %s, which no quantization_config in config.json describes",
                    codes->data.path, codes->name);
    if ((way->packing != PACKING_FP8 && n_cols % WORD_NIBBLES) ||
        (way->packing == PACKING_AWQ && n_rows % WORD_NIBBLES))
        return fail(err, STATUS_UNSUPPORTED,
                    "%s: %s is for a matrix of %u by %u, which does not fill words of 8 codes",
                    codes->data.path, codes->name, n_rows, n_cols);

    out->name = codes->name;
    out->codes = (struct stored_codes){
        .packing = way->packing,
        .n_rows = n_rows,
        .scale_rows = 1,
        .scale_cols = way_group(*way, n_cols),
        .scales_divide = way->scales_divide,
    };
    if (way->packing == PACKING_FP8)
        TRY(take_fp8(&source, *way, err));
    else if (way->packing == PACKING_ROWS)
        TRY(take_rows(&source, *way, err));
    else
        TRY(take_awq_or_gptq(&source, *way, err));
    out->tensor.n_values = (uint64_t)n_rows * n_cols;
    out->tensor.codes = &out->codes;
    return STATUS_OK;
}
