/* Hashes a cached piece where it lies, in a mapping of its file. That saves the copy, but reads
 * memory that others can change, so it is only for bytes that go nowhere else. Any thread. */
#pragma once

#include "core/worker/supply.h"

/* Whether the extent is cached, mapped, and wanted for nothing but its BLAKE3. */
bool can_hash_in_place(const struct extent *extent);
/* Hashes the extent and retires it. */
void hash_in_place(const struct extent *extent);
