/* BLAKE3 of WIDTH inputs at once, one in each lane of a vector. The build compiles this file once
 * for each width, with the instruction set that has vectors of that size. */
#include "core/hash/blake3.h"

typedef uint32_t words __attribute__((vector_size(4 * WIDTH)));
typedef uint8_t bytes __attribute__((vector_size(4 * WIDTH)));

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define UNROLL _Pragma("GCC unroll 16")

/* Lists of shuffle indices, from a formula for one lane. */
#define LANES_4(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#define LANES_8(f, x) LANES_4(f, x), f(4, x), f(5, x), f(6, x), f(7, x)
#define LANES_16(f, x)                                                                             \
    LANES_8(f, x), f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#define LANES(f, x) JOIN(LANES_, WIDTH)(f, x)

#define ITSELF(i, unused) (i)
/* Interleave the low (0) or high (1) words, or pairs of words, within each 128 bits. */
#define WORD_OF(i, high) (((i) & ~3) + (high)*2 + (i) % 4 / 2 + (i) % 2 * WIDTH)
#define PAIR_OF(i, high) (((i) & ~3) + (high)*2 + (i) % 2 + (i) % 4 / 2 * WIDTH)
/* Take the even (0) or odd (1) 128-bit groups of two vectors. */
#define GROUP_OF(i, odd) (((i) / 4 * 2 + (odd)) * 4 + (i) % 4)
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, LANES(f, x))

#define SHIFT_ROTATE(word, bits) ((word) >> (bits) | (word) << (32 - (bits)))
#if WIDTH == 8
/* AVX2 has no rotate, but moves whole bytes in one instruction. */
#define BYTES_OF(i, n)                                                                             \
    4 * (i) + (n) % 4, 4 * (i) + ((n) + 1) % 4, 4 * (i) + ((n) + 2) % 4, 4 * (i) + ((n) + 3) % 4
#define ROTATE_RIGHT(word, bits)                                                                   \
    ((bits) % 8 ? SHIFT_ROTATE(word, bits)                                                         \
                : (words)SHUFFLE((bytes)(word), (bytes)(word), BYTES_OF, (bits) / 8))
#else
#define ROTATE_RIGHT SHIFT_ROTATE
#endif

static inline __attribute__((always_inline)) void transpose(words rows[WIDTH])
{
    UNROLL
    for (int i = 0; i < WIDTH; i += 4) {
        words a = SHUFFLE(rows[i], rows[i + 1], WORD_OF, 0);
        words b = SHUFFLE(rows[i], rows[i + 1], WORD_OF, 1);
        words c = SHUFFLE(rows[i + 2], rows[i + 3], WORD_OF, 0);
        words d = SHUFFLE(rows[i + 2], rows[i + 3], WORD_OF, 1);
        rows[i] = SHUFFLE(a, c, PAIR_OF, 0);
        rows[i + 1] = SHUFFLE(a, c, PAIR_OF, 1);
        rows[i + 2] = SHUFFLE(b, d, PAIR_OF, 0);
        rows[i + 3] = SHUFFLE(b, d, PAIR_OF, 1);
    }
    UNROLL
    for (int distance = 4; distance < WIDTH; distance *= 2) {
        UNROLL
        for (int pair = 0; pair < WIDTH / 2; pair++) {
            int i = pair + pair / distance * distance;
            words even = SHUFFLE(rows[i], rows[i + distance], GROUP_OF, 0);
            rows[i + distance] = SHUFFLE(rows[i], rows[i + distance], GROUP_OF, 1);
            rows[i] = even;
        }
    }
}

blake3_batch JOIN(blake3_batch_, WIDTH);

void JOIN(blake3_batch_, WIDTH)(const uint8_t *input, size_t count, bool parents,
                                uint64_t first_chunk, struct digest *out)
{
    static const uint32_t iv[8] = {BLAKE3_IV};
    const size_t size = parents ? BLAKE3_BLOCK : BLAKE3_CHUNK;
    const words zero = {0}, lane = {LANES(ITSELF, 0)};
    const words low = parents ? zero : lane + (uint32_t)first_chunk;
    /* A comparison that holds gives -1, so subtracting it carries. */
    const words high = parents ? zero : (uint32_t)(first_chunk >> 32) - (words)(low < lane);

    const uint8_t *starts[WIDTH];
    for (size_t i = 0; i < WIDTH; i++)
        starts[i] = input + (i < count ? i : 0) * size;
    words h[8];
    UNROLL
    for (int i = 0; i < 8; i++)
        h[i] = zero + iv[i];

    for (size_t at = 0; at < size; at += BLAKE3_BLOCK) {
        words m[16];
        /* The lanes read a kilobyte apart, which no hardware prefetcher follows. */
        for (size_t i = 0; !parents && i < WIDTH; i++)
            __builtin_prefetch(input + WIDTH * (size + at) + i * BLAKE3_BLOCK);
        UNROLL
        for (size_t first = 0; first < 16; first += WIDTH) {
            UNROLL
            for (size_t i = 0; i < WIDTH; i++) {
                words row;
                memcpy(&row, starts[i] + at + 4 * first, sizeof(row));
                m[first + i] = row;
            }
            transpose(m + first);
        }
        uint32_t flags = parents ? BLAKE3_PARENT
                                 : (at == 0 ? BLAKE3_CHUNK_START : 0) |
                                       (at + BLAKE3_BLOCK == size ? BLAKE3_CHUNK_END : 0);
        words v[16] = {
            h[0],         h[1],         h[2], h[3],         h[4],
            h[5],         h[6],         h[7], zero + iv[0], zero + iv[1],
            zero + iv[2], zero + iv[3], low,  high,         zero + (uint32_t)BLAKE3_BLOCK,
            zero + flags};
        BLAKE3_ROUNDS(v, m);
        UNROLL
        for (int i = 0; i < 8; i++)
            h[i] = v[i] ^ v[i + 8];
    }

    uint32_t columns[8][WIDTH];
    memcpy(columns, h, sizeof(columns));
    for (size_t i = 0; i < count; i++)
        for (size_t word = 0; word < 8; word++)
            memcpy(out[i].bytes + 4 * word, &columns[word][i], 4);
}
