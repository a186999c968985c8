/* BLAKE3's constants and round function, shared by the scalar, vector and CUDA code.
 * The macros work on any type with + and ^, given a ROTATE_RIGHT(word, bits) for it. */
#pragma once

enum {
    BLAKE3_BLOCK = 64,
    BLAKE3_CHUNK = 1024,
    BLAKE3_CHUNK_START = 1,
    BLAKE3_CHUNK_END = 2,
    BLAKE3_PARENT = 4,
    BLAKE3_ROOT = 8,
    /* A tile is the subtree that one call, or one block of GPU threads, reduces to a digest. */
    TILE_CHUNKS = 256,
    TILE_BYTES = TILE_CHUNKS * BLAKE3_CHUNK,
};

#define BLAKE3_IV_LOW 0x6a09e667u, 0xbb67ae85u, 0x3c6ef372u, 0xa54ff53au
#define BLAKE3_IV BLAKE3_IV_LOW, 0x510e527fu, 0x9b05688cu, 0x1f83d9abu, 0x5be0cd19u

#define BLAKE3_HALF_MIX(v, a, b, c, d, word, first, second)                                        \
    (v)[a] += (v)[b] + (word);                                                                     \
    (v)[d] = ROTATE_RIGHT((v)[d] ^ (v)[a], first);                                                 \
    (v)[c] += (v)[d];                                                                              \
    (v)[b] = ROTATE_RIGHT((v)[b] ^ (v)[c], second)

/* Four independent half mixes side by side, so that their latencies overlap. */
#define BLAKE3_COLUMNS(v, m, w, x, y, z, first, second)                                            \
    BLAKE3_HALF_MIX(v, 0, 4, 8, 12, (m)[w], first, second);                                        \
    BLAKE3_HALF_MIX(v, 1, 5, 9, 13, (m)[x], first, second);                                        \
    BLAKE3_HALF_MIX(v, 2, 6, 10, 14, (m)[y], first, second);                                       \
    BLAKE3_HALF_MIX(v, 3, 7, 11, 15, (m)[z], first, second)

#define BLAKE3_DIAGONALS(v, m, w, x, y, z, first, second)                                          \
    BLAKE3_HALF_MIX(v, 0, 5, 10, 15, (m)[w], first, second);                                       \
    BLAKE3_HALF_MIX(v, 1, 6, 11, 12, (m)[x], first, second);                                       \
    BLAKE3_HALF_MIX(v, 2, 7, 8, 13, (m)[y], first, second);                                        \
    BLAKE3_HALF_MIX(v, 3, 4, 9, 14, (m)[z], first, second)

#define BLAKE3_ROUND(v, m, a, b, c, d, e, f, g, h, i, j, k, l, n, o, p, q)                         \
    BLAKE3_COLUMNS(v, m, a, c, e, g, 16, 12);                                                      \
    BLAKE3_COLUMNS(v, m, b, d, f, h, 8, 7);                                                        \
    BLAKE3_DIAGONALS(v, m, i, k, n, p, 16, 12);                                                    \
    BLAKE3_DIAGONALS(v, m, j, l, o, q, 8, 7)

/* Each row is the row above under the specification's message permutation. */
#define BLAKE3_ROUNDS(v, m)                                                                        \
    BLAKE3_ROUND(v, m, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);                      \
    BLAKE3_ROUND(v, m, 2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8);                      \
    BLAKE3_ROUND(v, m, 3, 4, 10, 12, 13, 2, 7, 14, 6, 5, 9, 0, 11, 15, 8, 1);                      \
    BLAKE3_ROUND(v, m, 10, 7, 12, 9, 14, 3, 13, 15, 4, 0, 11, 2, 5, 8, 1, 6);                      \
    BLAKE3_ROUND(v, m, 12, 13, 9, 11, 15, 10, 14, 8, 7, 2, 5, 3, 0, 1, 6, 4);                      \
    BLAKE3_ROUND(v, m, 9, 14, 11, 5, 8, 12, 15, 1, 13, 3, 0, 10, 2, 6, 4, 7);                      \
    BLAKE3_ROUND(v, m, 11, 15, 5, 0, 1, 9, 8, 6, 14, 10, 2, 12, 3, 4, 7, 13)
