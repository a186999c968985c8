#include "core/hash/blake3.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are read in host order");

#define ROTATE_RIGHT(word, bits) ((word) >> (bits) | (word) << (32 - (bits)))

blake3_batch blake3_batch_4, blake3_batch_8, blake3_batch_16;

static const struct blake3_variant variants[] = {
#ifdef __x86_64__
    {"avx512", 16, blake3_batch_16},
    {"avx2", 8, blake3_batch_8},
#endif
    {"128-bit", 4, blake3_batch_4},
};

static const struct blake3_variant *chosen;

const struct blake3_variant *blake3_variants(size_t *count)
{
    size_t first = 0;
#ifdef __x86_64__
    __builtin_cpu_init();
    first = __builtin_cpu_supports("avx512f") ? 0 : __builtin_cpu_supports("avx2") ? 1 : 2;
#endif
    *count = COUNT(variants) - first;
    return variants + first;
}

void blake3_use(const struct blake3_variant *variant)
{
    chosen = variant;
}

__attribute__((constructor)) static void use_fastest(void)
{
    size_t count;
    blake3_use(blake3_variants(&count));
}

static void compress(uint32_t h[8], const uint8_t *block, size_t size, uint64_t counter,
                     uint32_t flags)
{
    uint32_t m[16] = {0};
    if (size == BLAKE3_BLOCK)
        memcpy(m, block, BLAKE3_BLOCK);
    else if (size)
        memcpy(m, block, size);
    uint32_t v[16] = {
        [8] = BLAKE3_IV_LOW, (uint32_t)counter, (uint32_t)(counter >> 32), (uint32_t)size, flags};
    memcpy(v, h, 32);
    BLAKE3_ROUNDS(v, m);
    for (int i = 0; i < 8; i++)
        h[i] = v[i] ^ v[i + 8];
}

static struct digest as_digest(const uint32_t h[8])
{
    struct digest digest;
    memcpy(&digest, h, sizeof(digest));
    return digest;
}

static struct digest hash_chunk(const uint8_t *data, size_t size, uint64_t index, bool root)
{
    uint32_t h[8] = {BLAKE3_IV}, flags = BLAKE3_CHUNK_START;
    for (; size > BLAKE3_BLOCK; data += BLAKE3_BLOCK, size -= BLAKE3_BLOCK, flags = 0)
        compress(h, data, BLAKE3_BLOCK, index, flags);
    compress(h, data, size, index, flags | BLAKE3_CHUNK_END | (root ? BLAKE3_ROOT : 0));
    return as_digest(h);
}

static struct digest hash_parent(const struct digest pair[2], bool root)
{
    uint32_t h[8] = {BLAKE3_IV};
    compress(h, (const uint8_t *)pair, BLAKE3_BLOCK, 0, BLAKE3_PARENT | (root ? BLAKE3_ROOT : 0));
    return as_digest(h);
}

struct digest blake3_merge(struct digest *parts, size_t count, bool root)
{
    /* Pairing level by level, and carrying an odd one up, gives BLAKE3's left-heavy tree. */
    while (count > 2) {
        size_t pairs = count / 2;
        for (size_t done = 0, step; done < pairs; done += step) {
            step = MIN(pairs - done, chosen->width);
            if (step == 1)
                parts[done] = hash_parent(parts + 2 * done, false);
            else
                chosen->batch((const uint8_t *)(parts + 2 * done), step, true, 0, parts + done);
        }
        if (count % 2)
            parts[pairs] = parts[count - 1];
        count -= pairs;
    }
    return count == 2 ? hash_parent(parts, root) : parts[0];
}

struct digest blake3_tile(const void *data, size_t size, uint64_t first_chunk, bool root)
{
    if (size <= BLAKE3_CHUNK)
        return hash_chunk(data, size, first_chunk, root);
    struct digest parts[TILE_CHUNKS];
    size_t count = divide_up(size, BLAKE3_CHUNK), whole = size / BLAKE3_CHUNK;
    for (size_t done = 0; done < count;) {
        const uint8_t *next = (const uint8_t *)data + done * BLAKE3_CHUNK;
        size_t step = MIN(whole - done, chosen->width);
        if (step > 1)
            chosen->batch(next, step, false, first_chunk + done, parts + done);
        else
            parts[done] = hash_chunk(next, MIN(size - done * BLAKE3_CHUNK, BLAKE3_CHUNK),
                                     first_chunk + done, false);
        done += MAX(step, 1);
    }
    return blake3_merge(parts, count, root);
}

struct digest blake3(const void *data, size_t size)
{
    if (size <= TILE_BYTES)
        return blake3_tile(data, size, 0, true);
    size_t count = divide_up(size, TILE_BYTES);
    AUTO_FREE struct digest *tiles = NEW(struct digest, count);
    for (size_t i = 0; i < count; i++)
        tiles[i] = blake3_tile((const uint8_t *)data + i * TILE_BYTES,
                               MIN(size - i * TILE_BYTES, TILE_BYTES), i * TILE_CHUNKS, false);
    return blake3_merge(tiles, count, true);
}
