/* The BLAKE3 of a rank on a GPU. Where one stream writes the whole rank, most of it is hashed in
 * that stream's wake, so that little is left when the job ends. */
#pragma once

#include "core/worker/memories.h"

/* A place in a job's files. Places are in the order that a stream reads them. */
struct position {
    uint64_t shard, offset;
};

/* As one word in the same order, rounded down to a page. */
static inline uint64_t position_key(struct position position)
{
    return position.shard << 43 | MIN(position.offset >> 12, (UINT64_C(1) << 43) - 1);
}

static inline struct position position_of_key(uint64_t key)
{
    return (struct position){key >> 43, key << 21 >> 9};
}

/* Hashes what is new of each rank, given that every move has been made up to `reached`. */
int trail_follow(const struct plan *plan, struct position reached, struct memory *const *ranks,
                 struct error *error);
/* Hashes the rest of the first `bytes`. The next call starts afresh. */
int trail_finish(struct memory *memory, uint64_t bytes, struct digest *digest, struct error *error);
