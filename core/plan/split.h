/* Which part of a tensor each rank of a tp group gets: by split=, else by the model's family. Pure.
 */
#pragma once

#include "core/manifest/manifest.h"
#include "core/plan/model.h"
#include "core/shard/catalog.h"

/* A rank's part: these slices along `dim`, one after another. With none, it is the whole tensor. */
struct part {
    uint32_t dim, count;
    struct slice slices[3];
};

struct splitter {
    const struct manifest *manifest;
    const struct model *model;
    const struct catalog *catalog;
    bool guessed_heads; /* attention was split without a config.json */
};

int split_tensor(struct splitter *splitter, const struct stored_tensor *tensor, uint32_t tp_index,
                 struct part *part, struct error *error);
