/* Uses a cached piece where it lies, in a mapping of its file. Any thread. */
#pragma once

#include "core/worker/supply.h"

/* Whether the extent is cached, mapped, and wanted for nothing but its BLAKE3. Others can change
 * the mapping, so bytes that go anywhere else are hashed only after they have been copied. */
bool can_hash_in_place(const struct extent *extent);
/* Hashes the extent and retires it. */
void hash_in_place(const struct extent *extent);

/* Whether the extent, if it is cached, is better copied from the mapping than read. */
bool can_copy_in_place(const struct extent *extent);
/* Copies `size` of the extent's bytes, from `at` on. False if they are to be read after all. */
bool copy_in_place(const struct extent *extent, uint32_t at, uint32_t size, void *to);
