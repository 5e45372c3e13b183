/* builder.h - a program's weights and ops, collected as an architecture lists them.
 *
 * Each weight is found in the checkpoint and checked against the shape that the
 * config implies, or made random if there is no checkpoint. The first failure is
 * kept and later calls do nothing, so an architecture reads as a plain list.
 */
#pragma once

#include "compute/program.h"
#include "model/quantised.h"

enum role {
    ROLE_MATRIX, /* MODULE.weight, [n_outputs, n_inputs], or its quantised form */
    ROLE_NORM,   /* MODULE.weight, [n_outputs] */
    ROLE_BIAS,   /* MODULE.bias, [n_outputs] */
};

/* One of the modules whose tensors follow one another in a weight. A list ends with a NULL name. */
struct module {
    const char *name;
    uint32_t n_outputs;
};

/* A parameter that is no matrix, whatever its shape. Back ends see it as one vector. */
struct parameter {
    const char *name;     /* in full, after the prefix */
    uint64_t shape[3];    /* ends early at a 0 */
    float center, spread; /* of its random values */
};

struct builder {
    struct checkpoint *checkpoint;
    char prefix[64]; /* goes before every module's name */
    struct error failure;

    /* Set after builder_init(). */
    struct scheme scheme;
    enum weight_format quantize; /* what the layers' plain matrices become */

    uint32_t capacity; /* of each array */
    uint32_t n_ops, n_weights, n_tensors;
    struct op *ops;
    struct weight *weights;
    struct tensor *tensors;
    struct quantised *quantised; /* for each tensor */
    struct tensor **cuts;        /* for each weight, the parts that builder_deinterleave() gave it */
};

/* The builder owns the arrays that the program points to, and needs builder_free() even after a failure. */
enum status builder_init(struct builder *builder, struct checkpoint *checkpoint, uint32_t n_layers,
                         struct error *err);
void builder_free(struct builder *builder);

/* Only a matrix reads `n_inputs`. Modules that differ in format or order cannot be one matrix: each then gets
 * a weight of one part, and the others follow the one that is returned. */
const struct weight *builder_weight(struct builder *builder, enum role role, const struct module *modules,
                                    uint32_t n_inputs);
const struct weight *builder_parameter(struct builder *builder, struct parameter parameter);

/* For a weight of one module whose outputs repeat a pattern of three runs, as in Q K V Q K V. Reorders them
 * so that all first runs come first, then all second ones, then the third. */
void builder_deinterleave(struct builder *builder, const struct weight *weight, const uint32_t runs[3]);

void builder_op(struct builder *builder, struct op op);

/* Gives the program its ops and weights, or reports the first failure. */
enum status builder_finish(struct builder *builder, struct program *program, struct error *err);
