/* What a lane does with one slot: read a claim into it, describe and submit its batch, retire it.
 * A failure stops the stream, or is the outcome of its shard. */
#pragma once

#include "core/worker/relay.h"
#include "core/worker/stream.h"

struct slot {
    unsigned number, reads_pending;
    bool submitted, relayed;
    struct claim claim;
    size_t staged_bytes; /* to stage with the next submit */
    struct digest digests[BATCH_TILES];
    bool digests_saved;
};

/* A lane's state during a shift. */
struct work {
    struct shift *shift;
    struct stream *stream;
    struct lane *lane;
    const struct backend *backend;
    struct open_shard *owned;
    struct fault fault;
    struct relay relay;
    uint64_t waited; /* for the device, since the last slot was retired */
    struct slot slots[SLOTS], *filling;
};

/* Submits the slot and then gives it its bytes, in place of the next two calls. False if its claim
 * is not fit for that, or the CPUs have no need of it. */
bool slot_relay(struct work *work, struct slot *slot);
void slot_start_reads(struct work *work, struct slot *slot);
/* Once it has no reads pending. */
void slot_submit(struct work *work, struct slot *slot);
bool slot_is_with_device(const struct work *work, const struct slot *slot);
/* Waits for the device, and hands the claim back with its digests. */
void slot_retire(struct work *work, struct slot *slot);
