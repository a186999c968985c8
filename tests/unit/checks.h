/* Assertions that the unit tests share. */
#pragma once

#include <criterion/criterion.h>

#include "core/base/error.h"

#define assert_contains(text, phrase)                                                              \
    cr_assert_not_null(strstr(text, phrase), "'%s' lacks '%s'", text, phrase)

/* These need a `struct error error` in scope. */
#define assert_ok(call) cr_assert_geq(call, 0, "%s", error.text)
#define assert_fails(call, phrase)                                                                 \
    do {                                                                                           \
        cr_assert_lt(call, 0, "it succeeded; expected '%s'", phrase);                              \
        assert_contains(error.text, phrase);                                                       \
    } while (0)

/* A seeded generator, for property tests. */
static inline uint64_t random_below(uint64_t bound)
{
    static uint64_t state = 1;
    state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (state >> 20) % bound;
}

/* From 1 to 2^bits - 1, with every magnitude as likely as any other. */
static inline uint64_t random_magnitude(unsigned bits)
{
    uint64_t word = random_below(UINT64_C(1) << 32) << 32 | random_below(UINT64_C(1) << 32);
    return (word | UINT64_C(1) << 63) >> (63 - random_below(bits));
}
