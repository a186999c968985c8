/* How checkpoints lie on disk: what Hugging Face downloads leave. For the opener. */
#pragma once

#include "core/opener/listing.h"

/* The snapshot that a cache folder's refs/main names, or NULL for any other folder. */
char *main_snapshot(const struct view *view, const char *path);
bool find_hub_sum(const struct view *view, const char *path, struct expected_sum *sum);
