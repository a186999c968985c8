#include "core/service/handout.h"

#include "core/base/text.h"

static int make_table(const struct plan *plan, const struct plan_rank *rank)
{
    AUTO_BUFFER table = {0};
    AUTO_BUFFER extents = {0};
    AUTO_BUFFER names = {0};
    for (uint32_t i = 0; i < rank->tensor_count; i++) {
        const struct plan_tensor *tensor = &plan->tensors.at[rank->first_tensor + i];
        struct attach_tensor row = {tensor->offset,      tensor->bytes,
                                    names.size,          extents.size / sizeof(int64_t),
                                    tensor->name_length, tensor->dims};
        SET_TEXT(row.dtype, "%s", dtype_name(tensor->dtype));
        buffer_add(&table, &row, sizeof(row));
        buffer_add(&extents, plan_shape(plan, tensor), tensor->dims * sizeof(int64_t));
        buffer_add(&names, plan_text(plan, tensor->name), tensor->name_length + 1);
    }
    buffer_add(&table, extents.data, extents.size);
    buffer_add(&table, names.data, names.size);
    buffer_add(&table, "", 1); /* an empty file could not be mapped */
    return sealed_file("shardfs-table", table.data, table.size);
}

static void describe_rank(const struct result *result, size_t number, struct attach_reply *reply)
{
    const struct plan_rank *rank = &result->plan.ranks.at[number];
    const struct residence *residence = result->ranks[number].residence;
    reply->size = residence->size;
    reply->tensor_count = rank->tensor_count;
    for (uint32_t i = 0; i < rank->tensor_count; i++)
        reply->extent_count += result->plan.tensors.at[rank->first_tensor + i].dims;
    reply->kind = adapter_is_host(residence->adapter) ? ATTACH_HOST : ATTACH_CUDA;
    const char *digits = residence->adapter->exposure.identity.physical + strlen("GPU");
    for (size_t i = 0; reply->kind == ATTACH_CUDA && i < sizeof(reply->uuid); i++, digits += 2) {
        digits += *digits == '-';
        parse_hex(digits, &reply->uuid[i], 1);
    }
}

void handout_anticipate(struct result *result)
{
    enum { MANY = 4096 };
    for (size_t i = 0; i < result->plan.ranks.count; i++)
        if (result->ranks[i].table_fd < 0 && result->plan.ranks.at[i].tensor_count >= MANY)
            result->ranks[i].table_fd = make_table(&result->plan, &result->plan.ranks.at[i]);
}

int handout_prepare(struct result *result, size_t number, struct attach_reply *reply, int fds[2],
                    struct error *error)
{
    struct resident_rank *resident = &result->ranks[number];
    if (resident->table_fd < 0)
        resident->table_fd = make_table(&result->plan, &result->plan.ranks.at[number]);
    if (resident->table_fd < 0)
        return FAIL(error, -resident->table_fd, "cannot make the tensor table: %s",
                    strerror(-resident->table_fd));
    describe_rank(result, number, reply);
    fds[0] = resident->table_fd;
    fds[1] = resident->residence->fd;
    return 0;
}
