/* What a backend does to one slot of staged bytes: hash its tiles, and copy parts into ranks.
 * Shared with the CUDA kernels, which read a batch straight from pinned memory. */
#pragma once

#include <stdint.h>

#include "core/hash/blake3_core.h"

enum {
    PIECE_BYTES = 1 << 20,           /* the most that one slot holds of a shard */
    SLOT_BYTES = PIECE_BYTES + 4096, /* with room for the seams at a piece's two ends */
    SLOTS = 8,                       /* in one queue */
    COPY_BYTES = 64 << 10,           /* the most that one copy reads */
    BATCH_TILES = 64 + PIECE_BYTES / TILE_BYTES,
    BATCH_COPIES = 1024,
    KERNEL_THREADS = TILE_CHUNKS,
    PULL_BLOCKS = 2,          /* that stage a slot; the lanes together keep the bus full */
    PARCEL_BYTES = 128 << 10, /* a piece that is relayed comes in parts of this size */
};

/* A parcel's note is one of these, or where the parcel lies in its queue's staging. The host gives
 * that place up until the device has written PARCEL_TAKEN. */
enum { PARCEL_AWAITED = 1 << 30, PARCEL_TAKEN, PARCEL_WITHDRAWN };

struct tile {
    uint64_t first_chunk;
    uint32_t source; /* in the slot; a multiple of 64 */
    uint32_t size;
    uint32_t root;
};

/* `rows` runs of `run` bytes, `stride` apart, become consecutive elements at the address `target`.
 */
struct copy {
    uint64_t target;
    uint32_t source, rows, run, stride;
    uint32_t from, to; /* dtypes; if they are equal, the bytes are copied as they are */
};

struct batch {
    uint32_t tile_count, copy_count;
    uint32_t done;    /* set by the device, after everything else that it writes */
    uint32_t starved; /* a parcel was withdrawn or long in coming, so the batch did nothing */
    uint32_t parcels[PIECE_BYTES / PARCEL_BYTES]; /* their notes */
    struct tile tiles[BATCH_TILES];
    uint32_t digests[BATCH_TILES][8];
    struct copy copies[BATCH_COPIES];
};

/* A queue's memory on a GPU, which its batches use in turn. Each leaves the counts at 0. */
struct gpu_slot {
    uint8_t bytes[SLOT_BYTES];
    uint32_t started, pulled, starved, ended; /* blocks */
};
