/* How checkpoints lie on disk: folders, indexes, and what Hugging Face downloads leave.
 * For the opener. */
#pragma once

#include "core/opener/listing.h"

#define MAX_CONFIG_BYTES (16 * MIB)

/* A directory or an index, for a load: lists the checkpoint's shards. */
void list_checkpoint(struct listing *listing, const char *path);
void list_index(struct listing *listing, const char *path);

/* The snapshot that a cache folder's refs/main names, or NULL for any other folder. */
char *main_snapshot(const struct view *view, const char *path);
bool find_hub_sum(const struct view *view, const char *path, struct expected_sum *sum);
/* Expects of a shard the SHA-256 that a Hugging Face download recorded. */
void expect_hub_sum(struct listing *listing, uint32_t shard);
