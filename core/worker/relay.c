#include "core/worker/relay.h"

#include "core/worker/in_place.h"

bool relay_suits(const struct relay *relay, const struct claim *claim)
{
    const struct extent *piece = &claim->extents[0];
    const struct open_shard *open = piece->open;
    return !relay->closed && can_copy_in_place(piece) && !open->sha256 && !open->seams &&
           piece->window.offset >= open->shard->header_bytes && !extent_is_cold(piece);
}

void relay_prepare(struct batch *batch)
{
    for (size_t i = 0; i < COUNT(batch->parcels); i++)
        batch->parcels[i] = PARCEL_AWAITED;
}

static uint32_t offset_of(const struct staging *staging, const uint8_t *place)
{
    return (uint32_t)(place - (const uint8_t *)staging);
}

/* The first free place, since it is the likeliest to be cached. NULL if there is none. */
static uint8_t *take_place(struct relay *relay, struct staging *staging, const uint32_t *note)
{
    for (size_t i = 0; i < RELAY_PLACES; i++)
        if (!relay->notes[i] || __atomic_load_n(relay->notes[i], __ATOMIC_ACQUIRE) !=
                                    offset_of(staging, staging->places[i])) {
            relay->notes[i] = note;
            return staging->places[i];
        }
    return NULL;
}

void relay_piece(struct relay *relay, struct staging *staging, unsigned slot,
                 const struct extent *piece)
{
    uint32_t *note = staging->batches[slot].parcels, length = piece->window.length;
    bool sound = true;
    for (uint32_t at = 0; at < length; at += PARCEL_BYTES, note++) {
        uint8_t *place = take_place(relay, staging, note);
        if (!place)
            place = staging->slots[slot] + at;
        sound = sound && copy_in_place(piece, at, MIN(length - at, PARCEL_BYTES), place);
        __atomic_store_n(note, sound ? offset_of(staging, place) : PARCEL_WITHDRAWN,
                         __ATOMIC_RELEASE);
    }
    relay->closed |= !sound;
}

void relay_close(struct relay *relay)
{
    static atomic_flag told = ATOMIC_FLAG_INIT;
    if (!relay->closed && !atomic_flag_test_and_set(&told))
        log_line("a kernel waited too long for its bytes, which are sent again; this can happen "
                 "when the worker is paused or throttled, or with CUDA_LAUNCH_BLOCKING");
    relay->closed = true;
}
