#include "core/mesh/frame.h"

#include <inttypes.h>

#define MAGIC "SHFR"

/* After the magic and the version. The host is little-endian, as the wire is. */
/* clang-format off */
#define FIELDS(X) \
    X(opcode, 6) X(element, 8) X(flags, 10) X(source, 16) X(destination, 20) X(root, 24) \
    X(world, 28) X(sequence, 32) X(count, 40) X(payload_bytes, 48) X(job, 56)
/* clang-format on */

const char *opcode_name(enum opcode opcode)
{
#define OPCODE_WORDS(name, words) words,
    static const char *const names[] = {OPCODES(OPCODE_WORDS)};
    return names[opcode];
}

void frame_encode(const struct frame_header *header, uint8_t wire[FRAME_HEADER_BYTES])
{
    memset(wire, 0, FRAME_HEADER_BYTES);
    memcpy(wire, MAGIC, sizeof(MAGIC));
    wire[4] = FRAME_VERSION;
#define PUT(field, at) memcpy(wire + (at), &header->field, sizeof(header->field));
    FIELDS(PUT)
}

int frame_decode(const uint8_t wire[FRAME_HEADER_BYTES], struct frame_header *header,
                 struct error *error)
{
#define GET(field, at) memcpy(&header->field, wire + (at), sizeof(header->field));
    FIELDS(GET)
    if (memcmp(wire, MAGIC, 4) != 0)
        return FAIL(error, EPROTO, "it is not a frame");
    if (wire[4] != FRAME_VERSION || wire[5])
        return FAIL(error, EPROTO, "the frame is of version %d, not %d", wire[4] | wire[5] << 8,
                    FRAME_VERSION);
    if (header->opcode >= OPCODE_COUNT)
        return FAIL(error, EPROTO, "the frame has the unknown opcode %u", header->opcode);
    if (header->payload_bytes > MAX_FRAME_PAYLOAD)
        return FAIL(error, EPROTO, "the frame's payload is above the limit of 1 GiB");
    if (header->source >= header->world || header->destination >= header->world ||
        header->root >= header->world)
        return FAIL(error, EPROTO, "the frame names a rank outside its world of %u", header->world);
    return 0;
}

static int multiply(uint64_t a, uint64_t b, uint64_t *product, const char *quantity,
                    struct error *error)
{
    return __builtin_mul_overflow(a, b, product) ? FAIL(error, EOVERFLOW, "%s overflows", quantity)
                                                 : 0;
}

uint64_t counted_at(const struct counted_payload *payload, uint64_t rank)
{
    uint64_t count;
    memcpy(&count, payload->counts + rank * sizeof(count), sizeof(count));
    return count;
}

static int measure(struct counted_payload *payload, uint64_t ranks, uint64_t width, uint64_t *total,
                   struct error *error)
{
    *total = 0;
    for (uint64_t rank = 0; rank < ranks; rank++)
        if (__builtin_add_overflow(*total, counted_at(payload, rank), total))
            return FAIL(error, EOVERFLOW, "all-to-all-v receive count overflows");
    return multiply(*total, width, &payload->data_bytes, "all-to-all-v data", error);
}

int counted_encode(const uint64_t *counts, uint64_t ranks, uint64_t width, const void *data,
                   struct buffer *out, struct error *error)
{
    struct counted_payload payload = {(const uint8_t *)counts};
    uint64_t prefix, total;
    TRY(multiply(ranks, sizeof(*counts), &prefix, "all-to-all-v counts prefix", error));
    TRY(measure(&payload, ranks, width, &total, error));
    if (payload.data_bytes > MAX_FRAME_PAYLOAD || prefix > MAX_FRAME_PAYLOAD - payload.data_bytes)
        return FAIL(error, EINVAL, "the all-to-all-v payload is above the limit of 1 GiB");
    buffer_add(out, counts, prefix);
    buffer_add(out, data, payload.data_bytes);
    return 0;
}

int counted_decode(const struct frame_header *header, const void *payload, uint64_t ranks,
                   uint64_t width, struct counted_payload *decoded, struct error *error)
{
    uint64_t prefix, total;
    if (!(header->flags & FRAME_HAS_COUNTS))
        return FAIL(error, EPROTO, "the all-to-all-v frame is missing counts");
    TRY(multiply(ranks, sizeof(uint64_t), &prefix, "all-to-all-v counts prefix", error));
    if (header->payload_bytes < prefix)
        return FAIL(error, EPROTO, "the all-to-all-v counts prefix is truncated");
    struct counted_payload found = {payload, (const uint8_t *)payload + prefix};
    TRY(measure(&found, ranks, width, &total, error));
    if (total != header->count)
        return FAIL(error, EPROTO,
                    "the all-to-all-v counts sum to %" PRIu64 ", header declares %" PRIu64, total,
                    header->count);
    if (header->payload_bytes - prefix != found.data_bytes)
        return FAIL(error, EPROTO, "the all-to-all-v data has %" PRIu64 " bytes, expected %" PRIu64,
                    header->payload_bytes - prefix, found.data_bytes);
    *decoded = found;
    return 0;
}

int decode_typed(const void *payload, uint64_t bytes, uint64_t count, uint64_t width,
                 typed_decoder *decoder, void *context, struct error *error)
{
    uint64_t expected;
    TRY(multiply(count, width, &expected, "decoded payload bytes", error));
    if (bytes != expected)
        return FAIL(error, EPROTO, "the payload has %" PRIu64 " bytes, expected %" PRIu64, bytes,
                    expected);
    return decoder(context, payload, count, error);
}

int reduction_bytes(unsigned element, uint64_t count, uint64_t *bytes, struct error *error)
{
    unsigned bits = element == ELEMENT_C128     ? 128
                    : element == DTYPE_F4 + 1   ? 8
                    : element - 1 < DTYPE_COUNT ? dtype_bits(element - 1)
                                                : 0;
    if (!bits || bits % 8)
        return FAIL(error, EINVAL, "invalid length: element type %u has no width in bytes",
                    element);
    return multiply(count, bits / 8, bytes, "host reduction payload bytes", error);
}

int reduction_check_response(uint64_t bytes, uint64_t expected, struct error *error)
{
    if (bytes != expected)
        return FAIL(error, EPROTO, "host reduce response has %" PRIu64 " bytes, expected %" PRIu64,
                    bytes, expected);
    return 0;
}
