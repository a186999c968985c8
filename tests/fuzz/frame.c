/* The input is a frame. Its header and its counted payload encode back to what was decoded. */
#include "core/mesh/frame.h"
#include "tests/fuzz/fuzz.h"

static int count_call(void *calls, const void *elements, uint64_t count, struct error *error)
{
    (void)elements;
    (void)count;
    (void)error;
    ++*(int *)calls;
    return 0;
}

static void check_payload(const struct frame_header *header, const uint8_t *payload, uint64_t width)
{
    struct error error;
    int calls = 0;
    accepted(decode_typed(payload, header->payload_bytes, header->count, width, count_call, &calls,
                          &error),
             &error);
    REQUIRE(calls == ((uint128)header->count * width == header->payload_bytes));

    struct counted_payload counted;
    if (!accepted(counted_decode(header, payload, header->world, width, &counted, &error), &error))
        return;
    AUTO_FREE uint64_t *counts = NEW(uint64_t, header->world);
    for (uint32_t rank = 0; rank < header->world; rank++)
        counts[rank] = counted_at(&counted, rank);
    AUTO_BUFFER again = {0};
    REQUIRE(counted_encode(counts, header->world, width, counted.data, &again, &error) == 0);
    REQUIRE(again.size == header->payload_bytes && memcmp(again.data, payload, again.size) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct frame_header header, again;
    struct error error;
    if (size < FRAME_HEADER_BYTES || !accepted(frame_decode(data, &header, &error), &error))
        return 0;
    REQUIRE(*opcode_name(header.opcode) && header.payload_bytes <= MAX_FRAME_PAYLOAD);
    REQUIRE(MAX(MAX(header.source, header.destination), header.root) < header.world);
    uint8_t wire[FRAME_HEADER_BYTES];
    frame_encode(&header, wire);
    REQUIRE(frame_decode(wire, &again, &error) == 0);
    /* Bytes 12 to 15 are reserved. */
    REQUIRE(memcmp(wire, data, 12) == 0 && memcmp(wire + 16, data + 16, sizeof(wire) - 16) == 0);

    uint64_t width;
    if (header.payload_bytes <= size - FRAME_HEADER_BYTES &&
        accepted(reduction_bytes(header.element, 1, &width, &error), &error)) {
        AUTO_FREE uint8_t *payload = duplicate(data + FRAME_HEADER_BYTES, header.payload_bytes);
        check_payload(&header, payload, width);
    }
    return 0;
}
