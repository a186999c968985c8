/* Where the parcels of a piece go. The tests stand in for the device. */
#include "core/worker/relay.h"
#include "core/base/files.h"
#include "tests/unit/checks.h"

enum { PARCELS = PIECE_BYTES / PARCEL_BYTES, FILE_BYTES = 2 * PIECE_BYTES };

static struct staging staging;
static struct relay relay;
static struct plan_shard shard = {.file.size = FILE_BYTES};
static struct open_shard open_file = {.shard = &shard};

/* Each parcel of the file is filled with its number. */
static void make_file(void)
{
    int fd = open_file.file.fd = memory_file("parcels", FILE_BYTES);
    static uint8_t parcel[PARCEL_BYTES];
    for (off_t at = 0; at < FILE_BYTES; at += PARCEL_BYTES) {
        memset(parcel, (int)(at / PARCEL_BYTES), sizeof(parcel));
        cr_assert_eq(pwrite(fd, parcel, sizeof(parcel), at), sizeof(parcel));
    }
    open_file.mapped = mapped_open(fd, FILE_BYTES, PIECE_BYTES, false);
}

TestSuite(relay, .init = make_file);

static struct claim piece(uint64_t number)
{
    return (struct claim){1, {{&open_file, {number * PIECE_BYTES, PIECE_BYTES}}}};
}

static bool suits(uint64_t number)
{
    struct claim claim = piece(number);
    return relay_suits(&relay, &claim);
}

/* Through the slot of the same number. Gives the notes. */
static uint32_t *send_piece(unsigned number)
{
    struct claim claim = piece(number);
    relay_prepare(&staging.batches[number]);
    relay_piece(&relay, &staging, number, claim.extents);
    return staging.batches[number].parcels;
}

static void assert_at(uint32_t note, const uint8_t *place, size_t parcel)
{
    cr_assert_eq((uint8_t *)&staging + note, place);
    cr_assert(place[0] == parcel && place[PARCEL_BYTES - 1] == parcel);
}

Test(relay, a_place_is_used_again_only_once_its_parcel_is_taken)
{
    uint32_t *first = send_piece(0);
    first[2] = PARCEL_TAKEN;
    uint32_t *second = send_piece(1);
    for (size_t i = 0; i < PARCELS; i++) {
        if (i != 2)
            assert_at(first[i],
                      i < RELAY_PLACES ? staging.places[i] : staging.slots[0] + i * PARCEL_BYTES,
                      i);
        assert_at(second[i], i ? staging.slots[1] + i * PARCEL_BYTES : staging.places[2],
                  PARCELS + i);
    }
}

Test(relay, the_parcels_that_a_file_has_lost_are_withdrawn)
{
    cr_assert_eq(ftruncate(open_file.file.fd, 2 * PARCEL_BYTES + PARCEL_BYTES / 2), 0);
    cr_assert(suits(0));
    uint32_t *notes = send_piece(0);
    assert_at(notes[0], staging.places[0], 0);
    for (size_t i = 2; i < PARCELS; i++)
        cr_assert_eq(notes[i], PARCEL_WITHDRAWN);
    cr_assert_not(suits(0));
    cr_assert_eq(send_piece(1)[0], PARCEL_WITHDRAWN, "a second fault is caught too");
}

Test(relay, a_piece_with_part_of_the_header_is_not_relayed)
{
    shard.header_bytes = PIECE_BYTES;
    cr_assert(!suits(0) && suits(1));
    shard.header_bytes++;
    cr_assert_not(suits(1));
}
