/* Which pipeline stage each tensor goes to. Pure. */
#pragma once

#include "core/plan/model.h"
#include "core/shard/catalog.h"

#define BOTH_ENDS UINT32_MAX /* tied embeddings: the first stage and the last */

/* Fills `stages`, which has a place for each of the catalog's tensors. */
int assign_stages(const struct catalog *catalog, const struct model *model, const uint32_t *weights,
                  uint32_t pp, uint32_t *stages, struct error *error);
