#include "model/checkpoint.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "model/locate.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

enum { SHAPE_TEXT_BYTES = 24 * SAFETENSORS_MAX_DIMS };

struct entry {
    const struct stored_tensor *tensor;
    bool taken;
};

struct checkpoint {
    const char *folder;
    size_t n_files, n_entries;
    struct safetensors *files[CHECKPOINT_MAX_SHARDS];
    struct entry *entries; /* by name */
};

static int by_name(const void *left, const void *right)
{
    return strcmp(((const struct entry *)left)->tensor->name, ((const struct entry *)right)->tensor->name);
}

static struct entry *find(const struct checkpoint *checkpoint, const char *name)
{
    struct entry key = {.tensor = &(struct stored_tensor){.name = name}};
    return bsearch(&key, checkpoint->entries, checkpoint->n_entries, sizeof key, by_name);
}

static enum status open_file(struct checkpoint *checkpoint, const char *name, struct error *err)
{
    char path[PATH_MAX];
    TRY(locate_file(checkpoint->folder, name, path, err));
    for (size_t i = 0; i < checkpoint->n_files; i++)
        if (!strcmp(checkpoint->files[i]->path, path))
            return STATUS_OK;
    if (checkpoint->n_files == CHECKPOINT_MAX_SHARDS)
        return fail(err, STATUS_INVALID, "%s has more than %d shards", checkpoint->folder,
                    CHECKPOINT_MAX_SHARDS);
    TRY(safetensors_open(path, &checkpoint->files[checkpoint->n_files], err));
    checkpoint->n_files++;
    return STATUS_OK;
}

static bool leaves_folder(const char *name)
{
    return name[0] == '/' || !strncmp(name, "../", 3) || strstr(name, "/../");
}

/* Lists the open files' tensors. With an index, each counts only in the shard that the index gives it. */
static enum status list_entries(struct checkpoint *checkpoint, struct json weight_map, struct error *err)
{
    size_t n_tensors = 0;
    for (size_t i = 0; i < checkpoint->n_files; i++)
        n_tensors += checkpoint->files[i]->n_tensors;
    checkpoint->entries = calloc(n_tensors + 1, sizeof *checkpoint->entries);
    if (!checkpoint->entries)
        return fail(err, STATUS_INTERNAL, "out of memory listing the tensors of %s", checkpoint->folder);

    for (size_t i = 0; i < checkpoint->n_files; i++) {
        const struct safetensors *file = checkpoint->files[i];
        const char *file_name = file->path + strlen(checkpoint->folder) + 1, *shard = file_name;
        for (const struct stored_tensor *tensor = file->tensors; tensor < file->tensors + file->n_tensors;
             tensor++) {
            if (json_is_set(weight_map) && json_string(json_member(weight_map, tensor->name), &shard, err))
                return json_fail(err, STATUS_INVALID, weight_map, "lacks %s, which %s holds", tensor->name,
                                 file_name);
            if (!strcmp(shard, file_name))
                checkpoint->entries[checkpoint->n_entries++].tensor = tensor;
        }
    }
    qsort(checkpoint->entries, checkpoint->n_entries, sizeof *checkpoint->entries, by_name);
    return STATUS_OK;
}

static enum status open_shards(struct checkpoint *checkpoint, struct json weight_map, struct error *err)
{
    TRY(json_expect(weight_map, JSON_OBJECT, err));
    for (struct json_walk walk = {0}; json_next(weight_map, &walk);) {
        const char *shard;
        TRY(json_string(walk.value, &shard, err));
        if (leaves_folder(shard))
            return json_fail(err, STATUS_INVALID, walk.value, "names the shard %s, which leaves the folder",
                             json_text(walk.value));
        TRY(open_file(checkpoint, shard, err));
    }
    TRY(list_entries(checkpoint, weight_map, err));
    for (struct json_walk walk = {0}; json_next(weight_map, &walk);)
        if (!find(checkpoint, walk.key))
            return json_fail(err, STATUS_INVALID, walk.value,
                             "names the shard %s, which does not hold that tensor", json_text(walk.value));
    return STATUS_OK;
}

static bool is_absent(const char *path)
{
    struct stat link;
    return lstat(path, &link) && errno == ENOENT;
}

/* Where a folder has both, the single file wins, as it does in transformers. */
static enum status open_files(struct checkpoint *checkpoint, struct error *err)
{
    char path[PATH_MAX];
    TRY(locate_file(checkpoint->folder, SINGLE_FILE, path, err));
    if (!is_absent(path)) {
        TRY(open_file(checkpoint, SINGLE_FILE, err));
        return list_entries(checkpoint, (struct json){0}, err);
    }
    TRY(locate_file(checkpoint->folder, INDEX_FILE, path, err));
    if (is_absent(path))
        return fail(err, STATUS_INVALID,
                    "%s has neither " SINGLE_FILE " nor " INDEX_FILE
                    "; weights under other names or in other formats are not read",
                    checkpoint->folder);
    struct json index;
    TRY(json_load(path, &index, err));
    enum status status = open_shards(checkpoint, json_member(index, "weight_map"), err);
    json_free(index);
    return status;
}

enum status checkpoint_open(const char *folder, struct checkpoint **checkpoint, struct error *err)
{
    struct checkpoint *made = calloc(1, sizeof *made);
    if (!made)
        return fail(err, STATUS_INTERNAL, "out of memory opening %s", folder);
    made->folder = folder;
    enum status status = open_files(made, err);
    if (status)
        checkpoint_close(made);
    else
        *checkpoint = made;
    return status;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->n_files; i++)
        safetensors_close(checkpoint->files[i]);
    free(checkpoint->entries);
    free(checkpoint);
}

const struct stored_tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name)
{
    const struct entry *entry = find(checkpoint, name);
    return entry ? entry->tensor : NULL;
}

static const char *shape_text(const uint64_t *shape, uint32_t n_dims, char text[SHAPE_TEXT_BYTES])
{
    char *end = text;
    *end = '\0';
    for (uint32_t i = 0; i < n_dims; i++)
        end += sprintf(end, "%s%" PRIu64, i ? ", " : "", shape[i]);
    return text;
}

enum status checkpoint_take(struct checkpoint *checkpoint, const char *name, const char *type,
                            const uint64_t *shape, uint32_t n_dims, struct tensor *tensor, struct error *err)
{
    struct entry *entry = find(checkpoint, name);
    if (!entry)
        return fail(err, STATUS_INVALID,
                    "the checkpoint in %s lacks the tensor %s, which config.json calls for",
                    checkpoint->folder, name);
    const struct stored_tensor *stored = entry->tensor;
    if (type ? strcmp(stored->type, type) != 0 : !stored->is_float)
        return fail(err, STATUS_UNSUPPORTED, "%s: %s is %s, and only %s%s supported", stored->data.path, name,
                    stored->type, type ? type : "F32, F16 and BF16", type ? " is" : " are");
    char found[SHAPE_TEXT_BYTES], wanted[SHAPE_TEXT_BYTES];
    if (stored->n_dims != n_dims || memcmp(stored->shape, shape, n_dims * sizeof *shape) != 0)
        return fail(err, STATUS_INVALID, "%s: %s has shape [%s], but config.json implies [%s]",
                    stored->data.path, name, shape_text(stored->shape, stored->n_dims, found),
                    shape_text(shape, n_dims, wanted));
    entry->taken = true;
    *tensor = stored->data;
    return STATUS_OK;
}

enum status checkpoint_check_all_taken(const struct checkpoint *checkpoint, struct error *err)
{
    for (size_t i = 0; i < checkpoint->n_entries; i++) {
        const struct stored_tensor *tensor = checkpoint->entries[i].tensor;
        /* Older checkpoints store RoPE's frequencies, which follow from the config. */
        if (!checkpoint->entries[i].taken && !strstr(tensor->name, "rotary_emb.inv_freq"))
            return fail(err, STATUS_INVALID, "%s holds the tensor %s, which config.json has no place for",
                        tensor->data.path, tensor->name);
    }
    return STATUS_OK;
}
