/* Hands a cached piece to a kernel that has already been launched, a parcel at a time. Parcels go
 * through so few places that those stay in the CPU's cache, even where other programs fill it and
 * whole slots would be pushed out to memory. One thread at a time. */
#pragma once

#include "core/backend/backend.h"
#include "core/worker/supply.h"

/* Starts as zeros. */
struct relay {
    const uint32_t *notes[RELAY_PLACES]; /* of the last parcel that was put in each place */
    bool closed;                         /* a batch has starved, or is going to */
};

/* Whether the piece is in a mapping, and the host has no use for a whole copy of it. */
bool relay_suits(const struct relay *relay, const struct claim *claim);
/* Before the batch is submitted. */
void relay_prepare(struct batch *batch);
/* After that. It never waits for the device: a parcel that finds no place free goes in the slot. */
void relay_piece(struct relay *relay, struct staging *staging, unsigned slot,
                 const struct extent *piece);
/* For a batch that has starved. */
void relay_close(struct relay *relay);
