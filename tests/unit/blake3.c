#include "core/hash/blake3.h"
#include "core/base/text.h"
#include "tests/unit/checks.h"

/* What b3sum prints for that many bytes of 0, 1, ... 250, 0, 1, ... */
static const struct {
    size_t size;
    const char *hash;
} vectors[] = {
    {0, "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"},
    {1, "2d3adedff11b61f14c886e35afa036736dcd87a74d27b5c1510225d0f592e213"},
    {64, "4eed7141ea4a5cd4b788606bd23f46e212af9cacebacdc7d1f4c6dc7f2511b98"},
    {65, "de1e5fa0be70df6d2be8fffd0e99ceaa8eb6e8c93a63f2d8d1c30ecb6b263dee"},
    {1023, "10108970eeda3eb932baac1428c7a2163b0e924c9a9e25b35bba72b28f70bd11"},
    {1024, "42214739f095a406f3fc83deb889744ac00df831c10daa55189b5d121c855af7"},
    {1025, "d00278ae47eb27b34faecf67b4fe263f82d5412916c1ffd97c8cb7fb814b8444"},
    {2048, "e776b6028c7cd22a4d0ba182a8bf62205d2ef576467e838ed6f2529b85fba24a"},
    {3073, "7124b49501012f81cc7f11ca069ec9226cecb8a2c850cfe644e327d22d3e1cd3"},
    {8193, "bab6c09cb8ce8cf459261398d2e7aef35700bf488116ceb94a36d0f5f1b7bc3b"},
    {16384, "f875d6646de28985646f34ee13be9a576fd515f76b5b0a26bb324735041ddde4"},
    {31744, "62b6960e1a44bcc1eb1a611a8d6235b6b4b78f32e7abc4fb4c6cdcce94895c47"},
    {102400, "bc3e3d41a1146b069abffad3c0d44860cf664390afce4d9661f7902e7943e085"},
    {262144, "d57dc906e20d3fd326ffaa85535500486f46a0979f5a323f028dcabfd381fd4a"},
    {262145, "531c319935cf78f34869faebd865e5748266b1799039103bfb851a680d9ed30c"},
    {1310737, "06137d36cd5827718821df14455a039cfb05bdce09a91194f584bb254bef52ff"},
};

static uint8_t *pattern(size_t size)
{
    uint8_t *data = NEW(uint8_t, size);
    for (size_t i = 0; i < size; i++)
        data[i] = (uint8_t)(i % 251);
    return data;
}

Test(blake3, every_variant_gives_the_known_hashes)
{
    size_t count;
    const struct blake3_variant *variants = blake3_variants(&count);
    for (size_t v = 0; v < count; v++)
        for (size_t i = 0; i < COUNT(vectors); i++) {
            AUTO_FREE uint8_t *data = pattern(vectors[i].size);
            blake3_use(&variants[v]);
            struct short_text got = hex32(blake3(data, vectors[i].size).bytes);
            cr_assert_str_eq(got.text, vectors[i].hash, "%s, %zu bytes", variants[v].name,
                             vectors[i].size);
        }
}

Test(blake3, the_chunk_counter_carries_past_32_bits)
{
    size_t count;
    const struct blake3_variant *variants = blake3_variants(&count);
    AUTO_FREE uint8_t *data = pattern(16 * KIB);
    uint64_t first = (UINT64_C(1) << 32) - 2;
    for (size_t v = 0; v < count; v++) {
        struct digest together[16];
        variants[v].batch(data, variants[v].width, false, first, together);
        for (size_t i = 0; i < variants[v].width; i++) {
            struct digest alone =
                blake3_tile(data + i * BLAKE3_CHUNK, BLAKE3_CHUNK, first + i, false);
            cr_assert(digest_equal(&together[i], &alone));
        }
    }
}
