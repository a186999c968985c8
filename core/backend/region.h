/* A place in a runtime's memory. Every use first checks that the memory is that runtime's, is
 * mapped, and holds the bytes, even if there are none. Any thread that has entered the runtime. */
#pragma once

#include "core/backend/backend.h"

struct region {
    struct memory *memory;
    uint64_t offset;
};

static inline struct region region_after(struct region region, uint64_t bytes)
{
    return (struct region){region.memory, region.offset + bytes};
}

int region_pointer(const struct runtime *runtime, struct region region, uint64_t size,
                   uint64_t *address, struct error *error);
/* Waits for the runtime's work before it reads. */
int region_download(struct runtime *runtime, struct region from, size_t size, void *into,
                    struct error *error);
int region_upload(struct runtime *runtime, struct region to, size_t size, const void *from,
                  struct error *error);
