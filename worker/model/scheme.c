#include "model/scheme.h"

#include <string.h>
#include <strings.h>

#include "base/size.h"

static enum status refuse(struct json value, const char *supported, struct error *err)
{
    return json_fail(err, STATUS_UNSUPPORTED, value, "is %s, and only %s is supported", json_text(value),
                     supported);
}

static bool is_word(struct json value, const char *word)
{
    struct error unused;
    const char *text;
    return json_kind(value) == JSON_STRING && !json_string(value, &text, &unused) && !strcasecmp(text, word);
}

/* Each of these accepts a setting that is unset. */
static enum status expect_word(struct json value, const char *word, struct error *err)
{
    return !json_is_set(value) || is_word(value, word) ? STATUS_OK : refuse(value, word, err);
}

static enum status expect_flag(struct json value, bool wanted, struct error *err)
{
    bool flag = wanted;
    TRY(JSON_OPTIONAL(json_boolean, value, &flag, err));
    return flag == wanted ? STATUS_OK : refuse(value, wanted ? "true" : "false", err);
}

static enum status expect_nothing(struct json value, struct error *err)
{
    bool is_empty = json_kind(value) == JSON_OBJECT && !json_length(value);
    return !json_is_set(value) || is_empty ? STATUS_OK : refuse(value, "null", err);
}

static enum status expect_bits(struct json value, uint32_t wanted, struct error *err)
{
    uint32_t bits;
    TRY(json_u32(value, 1, 64, &bits, err));
    return bits == wanted ? STATUS_OK : refuse(value, wanted == 4 ? "4" : "8", err);
}

static enum status read_group(struct json value, struct way *way, struct error *err)
{
    int64_t size;
    TRY(json_i64(value, -1, INT32_MAX, &size, err));
    if (size != -1 && size != 32 && size != 64 && size != 128)
        return refuse(value, "32, 64, 128 or -1", err);
    way->group = (uint32_t)MAX(size, 0);
    return STATUS_OK;
}

static enum status read_block(struct json value, struct way *way, struct error *err)
{
    uint32_t sides[2];
    for (size_t i = 0; i < COUNT_OF(sides); i++)
        TRY(json_u32(json_at(value, i), 1, UINT32_MAX, &sides[i], err));
    if (json_length(value) != 2 || sides[0] != SCHEME_FP8_BLOCK || sides[1] != SCHEME_FP8_BLOCK)
        return refuse(value, "[128, 128]", err);
    way->group = SCHEME_FP8_BLOCK;
    return STATUS_OK;
}

/* ---- awq, gptq and fp8: one way, and exceptions to it under `dynamic` ---- */

struct settings {
    struct json usual, exception; /* the second may be unset */
};

static struct json setting(const struct settings *settings, const char *key)
{
    struct json value = json_member(settings->exception, key);
    return json_is_set(value) ? value : json_member(settings->usual, key);
}

/* The libraries and their versions name the layout under different keys. */
static enum status expect_layout(const struct settings *settings, const char *layout, struct error *err)
{
    TRY(expect_word(setting(settings, "checkpoint_format"), layout, err));
    return expect_word(setting(settings, "format"), layout, err);
}

/* A symmetric checkpoint stores its zeros too, so zero_point does not matter. */
static enum status read_awq(const struct settings *settings, struct way *way, struct error *err)
{
    *way = (struct way){.packing = PACKING_AWQ, .has_zeros = true};
    TRY(expect_bits(setting(settings, "bits"), 4, err));
    TRY(expect_word(setting(settings, "version"), "gemm", err));
    TRY(expect_layout(settings, "gemm", err));
    if (is_word(setting(settings, "backend"), "llm-awq"))
        return refuse(setting(settings, "backend"), "autoawq's layout", err);
    return read_group(setting(settings, "group_size"), way, err);
}

static enum status read_gptq(const struct settings *settings, struct way *way, struct error *err)
{
    struct json layout = setting(settings, "checkpoint_format");
    bool is_v2 = is_word(json_is_set(layout) ? layout : setting(settings, "format"), "gptq_v2");
    bool is_static = false;
    *way = (struct way){.packing = is_v2 ? PACKING_GPTQ_V2 : PACKING_GPTQ, .has_zeros = true};
    TRY(expect_bits(setting(settings, "bits"), 4, err));
    TRY(expect_layout(settings, is_v2 ? "gptq_v2" : "gptq", err));
    TRY(expect_flag(setting(settings, "is_marlin_format"), false, err));
    TRY(JSON_OPTIONAL(json_boolean, setting(settings, "desc_act"), &way->has_order, err));
    TRY(JSON_OPTIONAL(json_boolean, setting(settings, "static_groups"), &is_static, err));
    way->has_order &= !is_static;
    return read_group(setting(settings, "group_size"), way, err);
}

/* Only GPTQModel states its semantics, and only its weight_scale_inv really is an inverse. */
static enum status read_fp8(const struct settings *settings, struct way *way, struct error *err)
{
    struct json semantics = setting(settings, "weight_scale_semantics");
    *way = (struct way){.packing = PACKING_FP8, .scales_divide = json_is_set(semantics)};
    TRY(expect_word(semantics, "inverse", err));
    TRY(expect_word(setting(settings, "fmt"), "e4m3", err));
    return JSON_OPTIONAL(read_block, setting(settings, "weight_block_size"), way, err);
}

typedef enum status way_reader(const struct settings *settings, struct way *way, struct error *err);

/* Ways differ only in group and order, so SCHEME_MAX_WAYS holds all that there can be. */
static enum status add_way(const struct settings *settings, way_reader *read, struct scheme *scheme,
                           struct error *err)
{
    static const char *const unsupported[] = {"rotation", "adapter", "activation", "kv_cache_scheme"};
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        TRY(expect_nothing(setting(settings, unsupported[i]), err));
    struct way way;
    TRY(read(settings, &way, err));
    for (const struct way *known = scheme->ways; known < scheme->ways + scheme->n_ways; known++) {
        if (way.packing != known->packing || way.scales_divide != known->scales_divide)
            return json_fail(err, STATUS_UNSUPPORTED, settings->exception,
                             "changes what the tensors mean, and only their groups may differ");
        if (way.group == known->group && way.has_order == known->has_order)
            return STATUS_OK;
    }
    scheme->ways[scheme->n_ways++] = way;
    return STATUS_OK;
}

/* An exception's key is a pattern of modules. Those that start with "-:" are left plain. */
static enum status read_ways(struct json root, way_reader *read, struct scheme *scheme, struct error *err)
{
    struct json exceptions = json_member(root, "dynamic");
    TRY(add_way(&(struct settings){.usual = root}, read, scheme, err));
    TRY(JSON_OPTIONAL(json_expect, exceptions, JSON_OBJECT, err));
    for (struct json_walk walk = {0}; json_next(exceptions, &walk);)
        if (strncmp(walk.key, "-:", 2) != 0)
            TRY(add_way(&(struct settings){root, walk.value}, read, scheme, err));
    return STATUS_OK;
}

/* ---- compressed-tensors: a way for each of its config_groups ---- */

static bool is_reordered(struct json actorder)
{
    return is_word(actorder, "group") || is_word(actorder, "dynamic") || !strcmp(json_text(actorder), "true");
}

static enum status read_int_weights(struct json group, struct way *way, struct error *err)
{
    struct json weights = json_member(group, "weights"), strategy = json_member(weights, "strategy");
    struct json size = json_member(weights, "group_size");
    bool is_symmetric = true;
    TRY(expect_word(json_member(weights, "type"), "int", err));
    TRY(expect_bits(json_member(weights, "num_bits"), 4, err));
    TRY(expect_word(json_member(group, "format"), "pack-quantized", err));
    TRY(expect_nothing(json_member(group, "input_activations"), err));
    TRY(JSON_OPTIONAL(json_boolean, json_member(weights, "symmetric"), &is_symmetric, err));
    *way = (struct way){.packing = PACKING_ROWS,
                        .has_zeros = !is_symmetric,
                        .has_order = is_reordered(json_member(weights, "actorder"))};
    if (is_word(strategy, "channel"))
        return STATUS_OK;
    if (json_is_set(strategy) && !is_word(strategy, "group"))
        return refuse(strategy, "group or channel", err);
    return read_group(size, way, err);
}

static enum status read_float_weights(struct json group, struct way *way, struct error *err)
{
    struct json weights = json_member(group, "weights"), strategy = json_member(weights, "strategy");
    struct json inputs = json_member(group, "input_activations");
    *way = (struct way){.packing = PACKING_FP8};
    TRY(expect_bits(json_member(weights, "num_bits"), 8, err));
    TRY(expect_flag(json_member(weights, "symmetric"), true, err));
    TRY(expect_word(json_member(inputs, "type"), "float", err));
    if (json_is_set(inputs))
        TRY(expect_bits(json_member(inputs, "num_bits"), 8, err));
    if (is_word(strategy, "block"))
        return read_block(json_member(weights, "block_structure"), way, err);
    if (json_is_set(strategy) && !is_word(strategy, "tensor") && !is_word(strategy, "channel"))
        return refuse(strategy, "tensor, channel or block", err);
    return STATUS_OK;
}

static enum status read_compressed_tensors(struct json root, struct scheme *scheme, struct error *err)
{
    struct json groups = json_member(root, "config_groups"), layout = json_member(root, "format");
    if (!is_word(layout, "pack-quantized") && !is_word(layout, "float-quantized") &&
        !is_word(layout, "naive-quantized") && !is_word(layout, "mixed-precision"))
        return refuse(layout, "pack-quantized, float-quantized, naive-quantized or mixed-precision", err);
    TRY(expect_nothing(json_member(root, "kv_cache_scheme"), err));
    TRY(expect_nothing(json_member(root, "transform_config"), err));
    TRY(expect_word(json_member(json_member(root, "sparsity_config"), "format"), "dense", err));
    TRY(json_expect(groups, JSON_OBJECT, err));
    if (json_length(groups) == 0 || json_length(groups) > SCHEME_MAX_WAYS)
        return json_fail(err, STATUS_UNSUPPORTED, groups, "has %zu groups, and must have from 1 to %d",
                         json_length(groups), SCHEME_MAX_WAYS);
    for (struct json_walk walk = {0}; json_next(groups, &walk);) {
        struct json weights = json_member(walk.value, "weights");
        struct way *way = &scheme->ways[scheme->n_ways++];
        TRY(json_expect(weights, JSON_OBJECT, err));
        TRY(expect_nothing(json_member(walk.value, "output_activations"), err));
        TRY(is_word(json_member(weights, "type"), "float") ? read_float_weights(walk.value, way, err)
                                                           : read_int_weights(walk.value, way, err));
    }
    return STATUS_OK;
}

enum status scheme_read(struct json config, struct scheme *scheme, struct error *err)
{
    *scheme = (struct scheme){0};
    struct json root = json_member(config, "quantization_config");
    struct json older = json_member(config, "compression_config"); /* compressed-tensors' first name for it */
    if (!json_is_set(root) && json_is_set(json_member(older, "config_groups")))
        return read_compressed_tensors(older, scheme, err);
    if (!json_is_set(root))
        return STATUS_OK;
    struct json method = json_member(root, "quant_method");
    TRY(json_expect(root, JSON_OBJECT, err));
    TRY(json_expect(method, JSON_STRING, err));
    if (is_word(method, "compressed-tensors"))
        return read_compressed_tensors(root, scheme, err);
    if (is_word(method, "awq"))
        return read_ways(root, read_awq, scheme, err);
    if (is_word(method, "gptq"))
        return read_ways(root, read_gptq, scheme, err);
    if (is_word(method, "fp8"))
        return read_ways(root, read_fp8, scheme, err);
    return refuse(method, "awq, gptq, compressed-tensors or fp8", err);
}
