#include "core/worker/trail.h"

#include "core/worker/pool.h"

enum { SEAM_BYTES = 16 };     /* before a piece's start, which that piece may be the one to write */
enum { PARTS_AT_A_TIME = 4 }; /* enough blocks to fill a GPU */

/* Adds the digests of the parts before `end`, of memory that is `bytes` long. */
static int extend(struct memory *memory, struct digests *parts, uint64_t end, uint64_t bytes,
                  struct error *error)
{
    struct lane *lane;
    TRY(pool_take(&lane, error));
    size_t first = parts->list.count;
    while (parts->list.count < end)
        PUSH(parts->list, (struct digest){0});
    int result = memory->runtime->backend->hash(lane->queue, memory, bytes, first, end - first,
                                                parts->list.at + first, error);
    pool_give(lane);
    return result;
}

/* A rank's moves fill it in order, so its first unfinished move is where it is finished up to. */
static void find_finished(const struct plan *plan, struct position reached, uint64_t *finished)
{
    bool found[MAX_RANKS] = {false};
    uint64_t safe = reached.offset - MIN(reached.offset, SEAM_BYTES);
    size_t left = plan->ranks.count;
    EACH (move, plan->moves) {
        if (found[move->rank])
            continue;
        uint64_t read = move->shard < reached.shard                           ? UINT64_MAX
                        : move->shard == reached.shard && safe > move->offset ? safe - move->offset
                                                                              : 0;
        uint64_t whole = move->rows * move->run;
        uint64_t moved =
            move->rows == 1 ? MIN(read, whole) : MIN(read / move->stride, move->rows) * move->run;
        finished[move->rank] = move->target + moved * dtype_bits(move->to) / dtype_bits(move->from);
        found[move->rank] = moved < whole;
        if (found[move->rank] && !--left)
            break;
    }
}

int trail_follow(const struct plan *plan, struct position reached, struct memory *const *ranks,
                 struct error *error)
{
    uint64_t finished[MAX_RANKS] = {0};
    find_finished(plan, reached, finished);
    for (size_t rank = 0; rank < plan->ranks.count; rank++) {
        uint64_t end = finished[rank] / PART_BYTES;
        if (ranks[rank] && end >= memories_trail(ranks[rank])->list.count + PARTS_AT_A_TIME)
            TRY(extend(ranks[rank], memories_trail(ranks[rank]), end, plan->ranks.at[rank].span,
                       error));
    }
    return 0;
}

int trail_finish(struct memory *memory, uint64_t bytes, struct digest *digest, struct error *error)
{
    struct digests parts = memories_take_trail(memory);
    uint64_t end = MAX(1, divide_up(bytes, PART_BYTES));
    int result = extend(memory, &parts, end, bytes, error);
    if (result == 0)
        *digest = blake3_merge(parts.list.at, end, true);
    free(parts.list.at);
    return result;
}
