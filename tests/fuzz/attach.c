/* The input is the numbers of an attach reply, then its table. libshardfs must give out nothing
 * that lies outside the table or the rank's memory. */
#include <dlpack/dlpack.h>

#include "client/internal.h"
#include "tests/fuzz/fuzz.h"

static char memory[1 << 16];

static void check_tensor(struct shardfs_rank *rank, const struct shardfs_tensor *tensor)
{
    size_t offset = (size_t)((char *)tensor->data - memory);
    REQUIRE(offset <= rank->size && tensor->bytes <= rank->size - offset);
    REQUIRE(strlen(tensor->name) <= tensor->name_length && !tensor->name[tensor->name_length]);
    if (strlen(tensor->name) == tensor->name_length) {
        const struct shardfs_tensor *found = shardfs_find(rank, tensor->name);
        REQUIRE(found && equal(found->name, tensor->name));
    }
    DLManagedTensor *exported;
    REQUIRE(shardfs_dlpack(rank, tensor, &exported) == 0);
    const DLTensor *view = &exported->dl_tensor;
    uint128 bits = view->dtype.bits;
    for (int i = 0; i < view->ndim; i++)
        bits *= (uint64_t)view->shape[i];
    REQUIRE(bits == (uint128)8 * tensor->bytes);
    exported->deleter(exported);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct attach_reply reply = {0};
    size_t numbers = offsetof(struct attach_reply, uuid);
    if (size <= numbers)
        return 0;
    memcpy(&reply, data, numbers);
    AUTO_FREE char *table = allocate(size - numbers, 1);
    struct shardfs_rank rank = {.references = 1,
                                .ordinal = -1,
                                .memory = memory,
                                .size = reply.size % sizeof(memory),
                                .table = memcpy(table, data + numbers, size - numbers),
                                .table_size = size - numbers};
    if (table_read(&rank, &reply) < 0) {
        REQUIRE(*shardfs_error());
    } else {
        REQUIRE(shardfs_count(&rank) == reply.tensor_count);
        for (size_t i = 0; i < shardfs_count(&rank); i++)
            check_tensor(&rank, shardfs_at(&rank, i));
    }
    free(rank.tensors);
    free(rank.by_name);
    return 0;
}
