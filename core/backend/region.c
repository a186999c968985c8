#include "core/backend/region.h"

#include <inttypes.h>

int region_pointer(const struct runtime *runtime, struct region region, uint64_t size,
                   uint64_t *address, struct error *error)
{
    const struct memory *memory = region.memory;
    if (memory && memory->runtime != runtime)
        return FAIL(error, EINVAL, "a tensor is not resident on this adapter");
    if (!memory || !memory->address)
        return FAIL(error, EINVAL, "a tensor has no valid buffer");
    if (region.offset > memory->size || size > memory->size - region.offset)
        return FAIL(error, EINVAL,
                    "a tensor of %" PRIu64 " bytes at %" PRIu64 " is not inside its buffer", size,
                    region.offset);
    *address = memory->address + region.offset;
    return 0;
}

int region_download(struct runtime *runtime, struct region from, size_t size, void *into,
                    struct error *error)
{
    TRY(region_pointer(runtime, from, size, &(uint64_t){0}, error));
    if (!size)
        return 0;
    TRY(runtime->backend->synchronize(runtime, error));
    return runtime->backend->download(from.memory, from.offset, size, into, error);
}

int region_upload(struct runtime *runtime, struct region to, size_t size, const void *from,
                  struct error *error)
{
    TRY(region_pointer(runtime, to, size, &(uint64_t){0}, error));
    return size ? runtime->backend->upload(to.memory, to.offset, size, from, error) : 0;
}
