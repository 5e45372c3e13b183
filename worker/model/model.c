#include "model/model.h"

#include <stdlib.h>

#include "model/generation.h"
#include "model/locate.h"
#include "model/stack.h"

/* A model, and what its program points into. */
struct open_model {
    struct model model;
    struct config config;
    struct scheme scheme;
    struct checkpoint *checkpoint;
    struct builder builder;
};

static enum status read_configs(struct open_model *open, uint32_t context, struct error *err)
{
    char path[PATH_MAX];
    struct json root;
    TRY(locate_file(open->model.folder, "config.json", path, err));
    TRY(json_load(path, &root, err));
    enum status status = config_read(root, context, &open->config, err);
    if (!status)
        status = scheme_read(root, &open->scheme, err);
    if (!status)
        status = generation_read(root, open->config.n_vocab, &open->model, err);
    json_free(root);
    return status;
}

static enum status fill(struct open_model *open, const struct model_options *options, struct error *err)
{
    struct model *model = &open->model;
    const struct config *config = &open->config;
    TRY(locate_model(options->source, model, err));
    TRY(read_configs(open, options->context, err));
    if (!options->random_weights)
        TRY(checkpoint_open(model->folder, &open->checkpoint, err));
    TRY(builder_init(&open->builder, open->checkpoint, config->n_layers, err));
    open->builder.scheme = open->scheme;
    open->builder.quantize = options->quantize;
    TRY(stack_build(config, &open->builder, &model->program, err));
    model->context = config->context ? config->context : MODEL_NO_CONTEXT;
    model->long_context = config->long_context;
    model->window = config_common_window(config);
    model->dtype = config->has_dtype ? config->dtype : model->program.ops[0].matrix->parts[0].dtype;
    return STATUS_OK;
}

enum status model_open(const struct model_options *options, struct model **model, struct error *err)
{
    struct open_model *open = calloc(1, sizeof *open);
    if (!open)
        return fail(err, STATUS_INTERNAL, "out of memory opening %s", options->source);
    enum status status = fill(open, options, err);
    if (status)
        model_close(&open->model);
    else
        *model = &open->model;
    return status;
}

void model_close(struct model *model)
{
    struct open_model *open = (struct open_model *)model;
    if (!open)
        return;
    builder_free(&open->builder);
    checkpoint_close(open->checkpoint);
    free(open);
}
