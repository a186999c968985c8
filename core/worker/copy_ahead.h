/* Copies from a mapped file, which is in none of the processor's caches, into a staging buffer. */
#pragma once

#include <stddef.h>

/* Like memcpy. It also readies what follows `from` for the next call, and reads nothing beyond
 * `readable` bytes, which are at least `size`. */
void copy_ahead(char *to, const char *from, size_t size, size_t readable);
