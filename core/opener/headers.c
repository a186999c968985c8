#include "core/opener/headers.h"

#include <fcntl.h>

static int parse_header(const struct view *view, struct plan *plan, uint32_t number,
                        struct catalog *catalog, struct error *error)
{
    struct plan_shard *shard = &plan->shards.at[number];
    struct stat status;
    AUTO_CLOSE int fd = view_open_file(view, plan_text(plan, shard->path), &status);
    if (fd < 0)
        return FAIL(error, -fd, "%s", view_cause(fd));
    /* Reading ahead would pull data into the cache that a cold load reads directly. */
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);

    char lead[LEAD_BYTES] = {0};
    uint64_t size = 0;
    AUTO_BUFFER header = {0};
    int result = read_exactly(fd, lead, MIN(sizeof(lead), shard->file.size), 0);
    if (result == 0) {
        TRY(safetensors_header_size(lead, shard->file.size, &size, error));
        result = read_exactly(fd, buffer_extend(&header, size), size, 0);
    }
    if (result == -ENODATA || (result == 0 && memcmp(lead, header.data, 8) != 0))
        return FAIL(error, ESTALE, "it changed while it was being read");
    if (result < 0)
        return FAIL(error, -result, "%s", strerror(-result));
    TRY(safetensors_parse(header.data, size, shard->file.size, number, catalog, error));
    shard->header = plan_add_text(plan, header.data, size);
    shard->header_bytes = size;
    return 0;
}

static int check_names(const struct plan *plan, struct catalog *catalog, struct error *error)
{
    const struct stored_tensor *again = catalog_index(catalog);
    if (!again)
        return 0;
    const char *name = stored_name(catalog, again);
    uint32_t first = catalog_find(catalog, name, again->name_length)->shard;
    if (first == again->shard)
        return FAIL(error, EINVAL, "tensor '%s' is in it twice", name);
    return FAIL(error, EINVAL, "tensor '%s' is also in %s", name,
                plan_text(plan, plan->shards.at[first].path));
}

static void check_index(struct plan *plan, const struct catalog *catalog,
                        const struct listed_index *listed)
{
    EACH (entry, listed->index.entries) {
        const char *name = listed->index.text.data + entry->tensor;
        uint32_t shard = listed->shards[entry->file];
        const struct stored_tensor *tensor = catalog_find(catalog, name, entry->tensor_length);
        if (plan->shards.at[shard].problem || (tensor && tensor->shard == shard))
            continue;
        AUTO_FREE char *cause =
            format("it lacks tensor '%s', which %s puts there", name, listed->path);
        shard_fail(plan, shard, cause);
    }
}

void read_header(struct listing *listing, uint32_t shard, struct catalog *catalog)
{
    struct error error;
    if (parse_header(listing->view, listing->plan, shard, catalog, &error) < 0 ||
        check_names(listing->plan, catalog, &error) < 0)
        shard_fail(listing->plan, shard, error.text);
}

void read_headers(struct listing *listing, struct catalog *catalog)
{
    struct plan *plan = listing->plan;
    bool has_weights = false;
    EACH (incidental, listing->incidental)
        has_weights |= !*incidental;
    for (uint32_t i = 0; i < plan->shards.count; i++)
        if (!plan->shards.at[i].problem && !plan->shards.at[i].header_bytes &&
            !(has_weights && listing->incidental.at[i]))
            read_header(listing, i, catalog);
    EACH (listed, listing->indexes)
        check_index(plan, catalog, listed);
}
