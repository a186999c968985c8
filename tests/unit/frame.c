#include "core/mesh/frame.h"
#include "tests/unit/checks.h"

#define MAX64 UINT64_MAX
#define assert_error(call, errnum, phrase)                                                         \
    do {                                                                                           \
        assert_fails(call, phrase);                                                                \
        cr_assert_eq(error.code, -(errnum));                                                       \
    } while (0)

static struct error error;
static struct buffer payload;
static struct frame_header header;
static struct counted_payload decoded;

Test(frame, a_header_round_trips_and_is_checked)
{
    uint8_t wire[FRAME_HEADER_BYTES];
    const struct frame_header sent = {OPCODE_BROADCAST,  3,  1, 1, 2, 3, 4, 0x0102, 6,
                                      MAX_FRAME_PAYLOAD, {9}};
    frame_encode(&sent, wire);
    cr_assert(wire[32] == 2 && wire[33] == 1, "little-endian");
    assert_ok(frame_decode(wire, &header, &error));
    cr_assert(header.opcode == sent.opcode && header.element == 3 && header.flags == 1 &&
              header.source == 1 && header.destination == 2 && header.root == 3 &&
              header.world == 4 && header.sequence == 0x0102 && header.count == 6 &&
              header.payload_bytes == GIB && header.job[0] == 9);
    const struct {
        size_t at;
        const char *phrase;
    } faults[] = {{0, "not a frame"},
                  {4, "version"},
                  {6, "opcode"},
                  {16, "outside its world"},
                  {48, "1 GiB"}};
    for (size_t i = 0; i < COUNT(faults); i++) {
        frame_encode(&sent, wire);
        wire[faults[i].at] = 99;
        assert_error(frame_decode(wire, &header, &error), EPROTO, faults[i].phrase);
    }
}

static void encode(const uint64_t *counts, uint64_t ranks, uint64_t width, uint64_t total)
{
    static const uint8_t data[300] = {1, 2};
    buffer_cut(&payload, 0);
    assert_ok(counted_encode(counts, ranks, width, data, &payload, &error));
    header = (struct frame_header){
        .flags = FRAME_HAS_COUNTS, .count = total, .payload_bytes = payload.size};
}

Test(frame, counts_come_first_and_nothing_is_copied)
{
    encode((uint64_t[]){1, 256}, 2, 1, 257);
    cr_assert_arr_eq(payload.data, "\1\0\0\0\0\0\0\0\0\1\0\0\0\0\0\0", 16);
    encode((uint64_t[]){2, 0, 1}, 3, 2, 3);
    assert_ok(counted_decode(&header, payload.data, 3, 2, &decoded, &error));
    cr_assert((char *)decoded.data == payload.data + 24 && decoded.data_bytes == 6 &&
              counted_at(&decoded, 2) == 1);
    encode((uint64_t[]){0}, 1, 4, 0);
    assert_ok(counted_decode(&header, payload.data, 1, 4, &decoded, &error));
    cr_assert_eq(decoded.data_bytes, 0);
}

Test(frame, malformed_counts)
{
    encode((uint64_t[]){1, 1}, 2, 1, 2);
    const struct {
        struct frame_header header;
        const char *phrase;
    } cases[] = {
        {{.count = 2, .payload_bytes = 18}, "missing counts"},
        {{.flags = 1, .count = 2, .payload_bytes = 15}, "prefix is truncated"},
        {{.flags = 1, .count = 3, .payload_bytes = 18}, "counts sum to 2, header declares 3"},
        {{.flags = 1, .count = 2, .payload_bytes = 17}, "data has 1 bytes, expected 2"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_error(counted_decode(&cases[i].header, payload.data, 2, 1, &decoded, &error), EPROTO,
                     cases[i].phrase);
}

static int decoder_calls;

static int decode_u16(void *out, const void *elements, uint64_t count, struct error *failure)
{
    decoder_calls++;
    if (!out)
        return FAIL(failure, EDOM, "the decoder's own");
    memcpy(out, elements, 2 * count);
    return 0;
}

Test(frame, overflows_are_their_own_kind)
{
    uint64_t huge[] = {MAX64, 1}, bytes;
    header = (struct frame_header){.flags = FRAME_HAS_COUNTS, .payload_bytes = 16};
    assert_error(counted_decode(&header, huge, 2, 1, &decoded, &error), EOVERFLOW,
                 "all-to-all-v receive count");
    assert_error(counted_decode(&header, huge, MAX64, 1, &decoded, &error), EOVERFLOW,
                 "all-to-all-v counts prefix");
    assert_error(counted_decode(&header, huge, 1, 2, &decoded, &error), EOVERFLOW,
                 "all-to-all-v data");
    assert_error(counted_encode(huge, 1, 2, NULL, &payload, &error), EOVERFLOW,
                 "all-to-all-v data");
    assert_error(decode_typed(NULL, 0, MAX64, 2, decode_u16, NULL, &error), EOVERFLOW,
                 "decoded payload bytes");
    assert_error(reduction_bytes(DTYPE_F32 + 1, MAX64, &bytes, &error), EOVERFLOW,
                 "host reduction");
}

Test(frame, a_decoder_runs_once_and_only_on_an_exact_length)
{
    uint16_t values[2];
    assert_error(decode_typed("abc", 3, 2, 2, decode_u16, values, &error), EPROTO,
                 "3 bytes, expected 4");
    cr_assert_eq(decoder_calls, 0);
    assert_ok(decode_typed("\x00\x80\xff\x7f", 4, 2, 2, decode_u16, values, &error));
    cr_assert(decoder_calls == 1 && values[0] == 0x8000 && values[1] == 0x7fff);
    assert_error(decode_typed("ab", 2, 1, 2, decode_u16, NULL, &error), EDOM, "the decoder's own");
}

Test(frame, a_reductions_payload)
{
    const uint64_t cases[][3] = {
        {DTYPE_BF16 + 1, 3, 6}, {ELEMENT_C128, 2, 32}, {DTYPE_F4 + 1, 3, 3}, {DTYPE_F32 + 1, 0, 0}};
    uint64_t bytes;
    for (size_t i = 0; i < COUNT(cases); i++) {
        assert_ok(reduction_bytes((unsigned)cases[i][0], cases[i][1], &bytes, &error));
        cr_assert_eq(bytes, cases[i][2]);
    }
    assert_error(reduction_bytes(ELEMENT_NONE, 1, &bytes, &error), EINVAL, "invalid length");
    assert_error(reduction_check_response(3, 4, &error), EPROTO, "3 bytes");
    assert_error(reduction_check_response(1, 0, &error), EPROTO,
                 "host reduce response has 1 bytes, expected 0");
}
