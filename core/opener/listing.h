/* Turns a manifest's paths into the shards of a draft plan. A bad file becomes a shard with a
 * problem, so that a job can name them all. For the opener. */
#pragma once

#include "core/manifest/manifest.h"
#include "core/opener/view.h"
#include "core/plan/plan.h"
#include "core/shard/safetensors.h"

struct listed_index {
    char *path;
    struct shard_index index;
    uint32_t *shards; /* of each of its files */
};

struct listing {
    const struct view *view;
    const struct manifest *manifest;
    struct plan *plan;
    VECTOR(bool) incidental; /* for each shard: it has a sum, but is not meant to hold tensors */
    VECTOR(struct listed_index) indexes;
    void *known; /* a search tree that makes a load take each file once */
    bool adding_incidental, overflowed;
};

int list_sources(struct listing *listing, struct error *error);
void listing_free(struct listing *listing);

/* These return the shard's number. `status` is NULL if the file has not been looked at. */
uint32_t list_file(struct listing *listing, const char *path, const struct stat *status);
uint32_t list_problem(struct listing *listing, const char *path, const char *cause);
void list_expect(struct listing *listing, uint32_t shard, struct expected_sum sum);
void shard_fail(struct plan *plan, uint32_t shard, const char *cause);

/* A directory, for op=digest and format=raw: every file below it. */
void list_tree(struct listing *listing, const char *path);
