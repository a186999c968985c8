#include "core/worker/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include "core/base/system.h"
#include "core/worker/quota.h"

#define HUGE_PAGE (2 * MIB)
#define PATIENCE (50 * MILLISECOND) /* in which a busy lane would have been given back */

_Static_assert(MAX_LANES * sizeof(struct staging) <= 512 * MIB, "the bound on pinned memory");

static struct runtime *runtime;
static size_t busy_lanes;
static bool spares_cpu;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static VECTOR(struct lane *) idle;
static size_t made;

static int make_lane(struct lane **lane, struct error *error)
{
    size_t size = round_up(sizeof(struct staging), HUGE_PAGE);
    AUTO_FREE struct staging *staging = aligned_alloc(HUGE_PAGE, size);
    if (!staging)
        out_of_memory();
    madvise(staging, size, MADV_HUGEPAGE);
    AUTO_FREE struct lane *fresh = NEW(struct lane, 1);
    TRY(runtime->backend->open_queue(runtime, staging, &fresh->queue, error));
    reader_open(&fresh->reader, TAKE(staging), sizeof(struct staging));
    *lane = TAKE(fresh);
    return 0;
}

static void free_lane(struct lane *lane)
{
    struct staging *staging = lane->queue->staging;
    reader_close(&lane->reader);
    runtime->backend->close_queue(lane->queue);
    free(staging);
    free(lane);
}

int pool_start(struct runtime *opened, struct error *error)
{
    runtime = opened;
    /* A lane that loses its CPU while it holds the driver's lock stops the others. */
    size_t cpus = usable_cpus();
    spares_cpu = !runtime->backend->is_host && cpus >= 8;
    busy_lanes = MIN(cpus - spares_cpu, MOST_BUSY_LANES);
    quota_set_total(busy_lanes);
    for (; made < (runtime->backend->is_host ? 1 : busy_lanes + 1); made++) {
        struct lane *lane;
        int result = make_lane(&lane, error);
        if (result < 0)
            return made && result == -ENOMEM ? 0 : result;
        PUSH(idle, lane);
    }
    return 0;
}

void pool_leave_spare_cpu(void)
{
    if (spares_cpu)
        avoid_first_cpu();
}

void pool_give(struct lane *lane)
{
    pthread_mutex_lock(&lock);
    bool surplus = made > MAX_LANES;
    if (surplus)
        made--;
    else
        PUSH(idle, lane);
    pthread_mutex_unlock(&lock);
    if (surplus)
        free_lane(lane);
}

int pool_try(uint64_t waited, bool needs, struct lane **lane, struct error *error)
{
    pthread_mutex_lock(&lock);
    size_t bound = needs && waited > SECOND ? SIZE_MAX
                   : waited > PATIENCE      ? MAX_LANES
                                            : busy_lanes + 1;
    *lane = idle.count ? idle.at[--idle.count] : NULL;
    bool makes = !*lane && made < bound;
    made += makes;
    pthread_mutex_unlock(&lock);
    int result = makes ? make_lane(lane, error) : 0;
    if (result < 0) {
        pthread_mutex_lock(&lock);
        made--;
        pthread_mutex_unlock(&lock);
    }
    return result == -ENOMEM && !needs ? 0 : result;
}

int pool_take(struct lane **lane, struct error *error)
{
    for (uint64_t start = now_ns();; usleep(200)) {
        TRY(pool_try(now_ns() - start, true, lane, error));
        if (*lane)
            return 0;
    }
}
