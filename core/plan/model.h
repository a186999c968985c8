/* What a checkpoint's config.json says that matters to splitting it. Pure. */
#pragma once

#include "core/base/error.h"

/* All zeros stands for a checkpoint without one. */
struct model {
    bool known, untied;
    char type[64];
    uint64_t heads, kv_heads;
    uint64_t scale_block[2]; /* of block-quantised weights */
};

int model_parse(const char *text, size_t size, struct model *model, struct error *error);

/* Whether a tensor belongs to an image or audio encoder, and not to the language model. */
bool is_other_modality(const char *name);
