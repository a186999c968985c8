#include "core/worker/in_place.h"

#include <setjmp.h>
#include <signal.h>

#include "core/backend/batch.h"

/* Touching a page that the file no longer has raises SIGBUS. */
static _Thread_local sigjmp_buf *volatile escape;

static void on_bus_error(int number)
{
    if (escape)
        siglongjmp(*escape, 1);
    signal(number, SIG_DFL);
}

static void install_handler(void)
{
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = on_bus_error, .sa_flags = SA_NODEFER},
              NULL);
}

bool can_hash_in_place(const struct extent *extent)
{
    const struct open_shard *open = extent->open;
    return open->view && !open->sha256 && !open->direct_refused && !extent_is_cold(extent);
}

static struct digest hash_window(const struct extent *extent)
{
    const struct window *window = &extent->window;
    const uint8_t *data = (const uint8_t *)extent->open->view + window->offset;
    struct digest tiles[PIECE_BYTES / TILE_BYTES];
    size_t count = 0;
    for (uint64_t at = 0; at < window->length; at += TILE_BYTES)
        tiles[count++] = blake3_tile(data + at, MIN(window->length - at, TILE_BYTES),
                                     (window->offset + at) / BLAKE3_CHUNK,
                                     extent->open->shard->file.size <= TILE_BYTES);
    return blake3_merge(tiles, count, window->length == extent->open->shard->file.size);
}

void hash_in_place(const struct extent *extent)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handler);
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        escape = NULL;
        bool changed = !file_unchanged(&extent->open->shard->file, extent->open->file.fd);
        atomic_compare_exchange_strong(&extent->open->errnum, &(int){0},
                                       changed ? FILE_CHANGED : EIO);
        supply_retire(extent, NULL);
        return;
    }
    extent->open->view_touched = true;
    escape = &here;
    struct digest digest = hash_window(extent);
    escape = NULL;
    supply_retire(extent, &digest);
}
