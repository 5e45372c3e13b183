/* scheme.h - config.json's quantization_config: which library packed the checkpoint, and in what ways.
 *
 * Which modules are packed, and in which of the ways, is told by their tensors.
 * A setting that would change the result and has no field here is refused by name.
 */
#pragma once

#include "base/json.h"
#include "compute/tensor.h"

enum { SCHEME_MAX_WAYS = 16, SCHEME_FP8_BLOCK = 128 };

struct way {
    enum packing packing;
    uint32_t group; /* 32, 64, 128, or 0 for a whole row */
    bool has_zeros;
    bool has_order;     /* a tensor must say which group each input is in */
    bool scales_divide; /* otherwise they multiply */
};

struct scheme {
    uint32_t n_ways; /* 0 if the checkpoint is not quantised */
    struct way ways[SCHEME_MAX_WAYS];
};

enum status scheme_read(struct json config, struct scheme *scheme, struct error *err);

static inline enum weight_format packing_format(enum packing packing)
{
    return packing == PACKING_FP8 ? WEIGHT_FP8 : WEIGHT_INT4;
}

static inline uint32_t way_group(struct way way, uint32_t n_cols)
{
    return way.group && way.group < n_cols ? way.group : n_cols;
}
