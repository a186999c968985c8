#include "core/plan/planner.h"

#include <fnmatch.h>

static int assign_readers(const struct devices *devices, struct plan *plan, struct error *error)
{
    AUTO_FREE struct work_item *items = NEW(struct work_item, plan->shards.count);
    for (size_t i = 0; i < plan->shards.count; i++)
        items[i] = (struct work_item){i, plan->shards.at[i].file.size};
    struct work_range ranges[MAX_DEVICES];
    TRY(partition(devices->weights, devices->count, items, plan->shards.count, ranges, error));
    for (uint32_t device = 0; device < devices->count; device++)
        for (size_t i = 0; i < ranges[device].count; i++)
            plan->shards.at[ranges[device].items[i].index].device = device;
    return 0;
}

int plan_digest(const struct devices *devices, struct plan *plan, struct error *error)
{
    return assign_readers(devices, plan, error);
}

/* Applies only=, and remembers which patterns have matched. */
struct filter {
    const struct manifest *manifest;
    bool matched[MAX_PATTERNS];
};

static bool keeps(struct filter *filter, const char *name)
{
    bool kept = !filter->manifest->only.count;
    for (size_t i = 0; i < filter->manifest->only.count; i++)
        if ((!kept || !filter->matched[i]) && fnmatch(filter->manifest->only.at[i], name, 0) == 0)
            kept = filter->matched[i] = true;
    return kept;
}

static int check_filter(const struct filter *filter, struct error *error)
{
    for (size_t i = 0; i < filter->manifest->only.count; i++)
        if (!filter->matched[i])
            return FAIL(error, ENOENT, "only=%s matches no tensor", filter->manifest->only.at[i]);
    return 0;
}

/* Adds a tensor to the last rank, filled from consecutive bytes of a shard. */
static int add_whole(struct plan *plan, struct plan_tensor tensor, const uint64_t *shape,
                     struct move move, struct error *error)
{
    TRY(plan_add_tensor(plan, tensor, shape, &move.target, error));
    move.rank = (uint32_t)plan->ranks.count - 1;
    move.rows = 1;
    move.from = move.to = tensor.dtype;
    if (move.run)
        PUSH(plan->moves, move);
    return 0;
}

int plan_raw(const struct manifest *manifest, const struct devices *devices, struct plan *plan,
             struct error *error)
{
    TRY(assign_readers(devices, plan, error));
    struct filter filter = {manifest};
    for (uint32_t device = 0, i = 0; device < devices->count; device++) {
        PUSH(plan->ranks, (struct plan_rank){.number = device, .pp = device, .device = device});
        for (; i < plan->shards.count && plan->shards.at[i].device == device; i++) {
            const struct plan_shard *shard = &plan->shards.at[i];
            const char *name = plan_text(plan, shard->path);
            if (equal(name, "__metadata__"))
                return FAIL(error, EINVAL,
                            "safetensors reserves the name __metadata__; "
                            "write ./__metadata__");
            struct plan_tensor tensor = {.name = shard->path,
                                         .name_length = (uint32_t)strlen(name),
                                         .dtype = DTYPE_U8,
                                         .dims = 1};
            if (keeps(&filter, name))
                TRY(add_whole(plan, tensor, &shard->file.size,
                              (struct move){.shard = i, .run = shard->file.size}, error));
        }
    }
    plan_order_moves(plan);
    return check_filter(&filter, error);
}

int plan_tensors(const struct manifest *manifest, const struct devices *devices,
                 const struct catalog *catalog, struct plan *plan, struct error *error)
{
    TRY(assign_readers(&(struct devices){1, {devices->weights[0]}}, plan, error));
    uint64_t names = plan_add_text(plan, catalog->names.data, catalog->names.size);
    plan->metadata = plan_add_text(plan, catalog->metadata.data, catalog->metadata.size);
    struct filter filter = {manifest};
    PUSH(plan->ranks, (struct plan_rank){0});
    EACH (stored, catalog->tensors) {
        struct plan_tensor tensor = {.name = names + stored->name,
                                     .name_length = stored->name_length,
                                     .dtype = stored->dtype,
                                     .dims = stored->dims};
        struct move move = {.shard = stored->shard, .offset = stored->offset, .run = stored->bytes};
        if (keeps(&filter, stored_name(catalog, stored)))
            TRY(add_whole(plan, tensor, stored_shape(catalog, stored), move, error));
    }
    plan_order_moves(plan);
    return check_filter(&filter, error);
}
