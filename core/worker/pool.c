#include "core/worker/pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include "core/base/system.h"

#define HUGE_PAGE (2 * MIB)

_Static_assert(MAX_LANES * sizeof(struct staging) <= 512 * MIB, "the bound on pinned memory");

static struct runtime *runtime;
static size_t share; /* of one job */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t returned = PTHREAD_COND_INITIALIZER;
static VECTOR(struct lane *) idle;
static size_t out;

static int make_lane(struct lane **made, struct error *error)
{
    size_t size = round_up(sizeof(struct staging), HUGE_PAGE);
    AUTO_FREE struct staging *staging = aligned_alloc(HUGE_PAGE, size);
    if (!staging)
        out_of_memory();
    madvise(staging, size, MADV_HUGEPAGE);
    AUTO_FREE struct lane *lane = NEW(struct lane, 1);
    TRY(runtime->backend->open_queue(runtime, staging, &lane->queue, error));
    reader_open(&lane->reader, TAKE(staging), sizeof(struct staging));
    *made = TAKE(lane);
    return 0;
}

int pool_start(struct runtime *opened, struct error *error)
{
    runtime = opened;
    share = usable_cpus();
    struct lane *lanes[MAX_LANES];
    int count = pool_take(runtime->backend->is_host ? 1 : GPU_LANES, lanes, error);
    for (int i = 0; i < count; i++)
        pool_give(lanes[i]);
    return MIN(count, 0);
}

void pool_give(struct lane *lane)
{
    pthread_mutex_lock(&lock);
    if (lane)
        PUSH(idle, lane);
    out--;
    pthread_cond_signal(&returned);
    pthread_mutex_unlock(&lock);
}

int pool_take(size_t wanted, struct lane **lanes, struct error *error)
{
    pthread_mutex_lock(&lock);
    while (out == MAX_LANES)
        pthread_cond_wait(&returned, &lock);
    size_t granted = MAX(1, MIN(MIN(wanted, share), (MAX_LANES - out) / 2)), count = 0;
    out += granted;
    while (count < granted && idle.count)
        lanes[count++] = idle.at[--idle.count];
    pthread_mutex_unlock(&lock);

    int result = 0;
    while (count < granted && (result = make_lane(&lanes[count], error)) == 0)
        count++;
    for (size_t missing = count; missing < granted; missing++)
        pool_give(NULL);
    return count && (result == 0 || result == -ENOMEM) ? (int)count : result;
}
