/* ringside pull: downloads a model into the Hugging Face cache. */
#include "cli/pull.h"

#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "cli/cache.h"
#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/hub.h"
#include "cli/private_worker.h"
#include "cli/progress.h"

#define CONFIG "config.json"
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"

static const struct {
    const char *name;
    bool required;
} small_files[] = {
    {CONFIG, true},
    {"generation_config.json", false},
    {"tokenizer.json", true},
    {"tokenizer_config.json", false},
    {"special_tokens_map.json", false},
    {"chat_template.jinja", false},
    {"additional_chat_templates/tool_use.jinja", false},
};

/* The shards that the snapshot's index names, as an object's keys. Null if the index is unusable. */
static json_object *read_shards(const char *snapshot)
{
    char path[PATH_MAX];
    if (!format_path(path, "%s/" WEIGHTS_INDEX, snapshot))
        return NULL;
    json_object *index = json_object_from_file(path), *shards = NULL;
    json_object *map = json_object_object_get(index, "weight_map");
    if (json_object_is_type(map, json_type_object) && json_object_object_length(map) > 0) {
        shards = must(json_object_new_object());
        for (struct lh_entry *entry = lh_table_head(json_object_get_object(map)); entry;
             entry = entry->next) {
            const char *shard = json_object_get_string(lh_entry_v(entry));
            json_object_object_add(shards, shard ? shard : "", NULL);
        }
    }
    json_object_put(index);
    return shards;
}

static bool holds(const char *snapshot, const char *name)
{
    char path[PATH_MAX];
    return cache_is_plain_name(name) && format_path(path, "%s/%s", snapshot, name) && access(path, R_OK) == 0;
}

/* Other programs fill the same cache, and may have taken only a tokenizer, or some of the shards. */
static bool is_complete(const char *snapshot)
{
    for (size_t i = 0; i < COUNT_OF(small_files); i++)
        if (small_files[i].required && !holds(snapshot, small_files[i].name))
            return false;
    if (holds(snapshot, WEIGHTS))
        return true;
    json_object *shards = read_shards(snapshot);
    if (!shards)
        return false;
    bool complete = true;
    for (struct lh_entry *shard = lh_table_head(json_object_get_object(shards)); shard; shard = shard->next)
        complete = complete && holds(snapshot, lh_entry_k(shard));
    json_object_put(shards);
    return complete;
}

/* `names` are an object's keys. Nothing is fetched unless the disk has room for all. */
static bool fetch_weights(const struct cache *cache, struct hub *hub, json_object *names)
{
    struct lh_entry *first = lh_table_head(json_object_get_object(names));
    double needed_bytes = 0;
    for (struct lh_entry *entry = first; entry; entry = entry->next) {
        struct hub_file file;
        if (!hub_describe(hub, lh_entry_k(entry), &file))
            return false;
        needed_bytes += (double)cache_missing_bytes(cache, hub, &file);
    }
    struct statvfs disk;
    bool is_known = statvfs(cache->folder, &disk) == 0 && disk.f_blocks > 0;
    double free_bytes = is_known ? (double)disk.f_bavail * (double)disk.f_frsize : needed_bytes;
    if (needed_bytes > free_bytes)
        return complain("the weights need %s more and the disk of %s has %s free; make room, or set "
                        "HF_HUB_CACHE to a folder on another disk",
                        size_text(needed_bytes).text, cache->folder, size_text(free_bytes).text);
    for (struct lh_entry *entry = first; entry; entry = entry->next)
        if (!cache_fetch(cache, hub, lh_entry_k(entry)))
            return false;
    return true;
}

static bool fetch_unsharded(const struct cache *cache, struct hub *hub)
{
    json_object *names = must(json_object_new_object());
    json_object_object_add(names, WEIGHTS, NULL);
    bool ok = fetch_weights(cache, hub, names);
    json_object_put(names);
    return ok;
}

static bool fetch_shards(const struct cache *cache, struct hub *hub, const char *snapshot)
{
    json_object *shards = read_shards(snapshot);
    if (!shards)
        return complain("%s/" WEIGHTS_INDEX " has no \"weight_map\" of tensors to files", snapshot);
    struct lh_entry *first = lh_table_head(json_object_get_object(shards));
    bool ok = true;
    for (struct lh_entry *shard = first; ok && shard; shard = shard->next) {
        const char *name = lh_entry_k(shard);
        if (!cache_is_plain_name(name) || !hub_lists(hub, name))
            ok = complain(WEIGHTS_INDEX " names \"%s\", which is not a file in the model's folder", name);
    }
    ok = ok && fetch_weights(cache, hub, shards);
    json_object_put(shards);
    return ok;
}

static bool fetch_files(const struct cache *cache, struct hub *hub, const char *model, const char *snapshot)
{
    for (size_t i = 0; i < COUNT_OF(small_files); i++)
        if (small_files[i].required && !hub_lists(hub, small_files[i].name))
            return complain("%s has no %s, which the worker needs", model, small_files[i].name);
    if (!hub_lists(hub, WEIGHTS) && !hub_lists(hub, WEIGHTS_INDEX))
        return complain("%s has neither " WEIGHTS " nor " WEIGHTS_INDEX
                        "; the worker reads only safetensors, under those names",
                        model);

    for (size_t i = 0; i < COUNT_OF(small_files); i++) {
        if (hub_lists(hub, small_files[i].name) && !cache_fetch(cache, hub, small_files[i].name))
            return false;
        if (!strcmp(small_files[i].name, CONFIG) && !private_worker_accepts(snapshot))
            return complain("%s cannot be run, so its weights are not fetched", model);
    }
    if (hub_lists(hub, WEIGHTS))
        return fetch_unsharded(cache, hub);
    return cache_fetch(cache, hub, WEIGHTS_INDEX) && fetch_shards(cache, hub, snapshot);
}

static bool is_offline(void)
{
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = getenv("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < COUNT_OF(yes); i++)
        if (strcasecmp(value, yes[i]) == 0)
            return true;
    return false;
}

static bool pull(const char *model, bool update, char snapshot[PATH_MAX])
{
    struct cache cache;
    if (!cache_locate(&cache, model))
        return false;
    if ((!update || is_offline()) && cache_main_snapshot(&cache, snapshot) && is_complete(snapshot))
        return true;
    if (is_offline())
        return complain("HF_HUB_OFFLINE is set, and %s does not hold all of %s", cache.folder, model);

    struct hub *hub = hub_open(model);
    if (!hub)
        return false;
    /* refs/main moves last, so an update that fails leaves the old version in use. */
    bool pulled = cache_snapshot(&cache, hub_commit(hub), snapshot) &&
                  fetch_files(&cache, hub, model, snapshot) && cache_set_main(&cache, hub_commit(hub));
    hub_close(hub);
    return pulled;
}

bool pull_if_missing(const char *model, char snapshot[PATH_MAX])
{
    return pull(model, false, snapshot);
}

int pull_main(int argc, char **argv)
{
    const struct syntax syntax = {
        .usage = "pull ORG/NAME",
        .about =
            "Downloads a model into the Hugging Face cache, or brings it up to date, and prints its folder.\n"
            "Honours HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE.",
        .least_operands = 1,
        .most_operands = 1,
    };
    struct arguments arguments;
    flags_parse(&syntax, argc, argv, &arguments);

    char snapshot[PATH_MAX];
    if (!pull(arguments.operands[0], true, snapshot))
        return EXIT_FAILURE;
    puts(snapshot);
    return flush_output() ? EXIT_SUCCESS : EXIT_FAILURE;
}
