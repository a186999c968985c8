/* A team's collectives on NCCL, which is opened at run time. Its calls can hang when a peer dies,
 * so they run only in a job's own process, which is killed when the job fails. For team.c. */
#pragma once

#include "core/mesh/team.h"

struct nccl_id {
    char bytes[128];
};

/* The library's version, or 0 if it is not installed. */
int nccl_version(void);
int nccl_make_id(struct nccl_id *id, struct error *error);
int nccl_join(struct team *team, const struct nccl_id *id, struct error *error);

bool nccl_can_reduce(enum dtype dtype);
int nccl_move(struct team *team, struct region from, const struct slice *sends, struct region to,
              const struct slice *receives, struct error *error);
int nccl_broadcast(struct team *team, uint32_t root, struct region from, struct region to,
                   uint64_t size, struct error *error);
int nccl_reduce(struct team *team, enum opcode opcode, enum dtype dtype, struct region from,
                const struct slice *slices, struct region to, struct error *error);
