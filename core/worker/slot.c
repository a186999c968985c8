#include "core/worker/slot.h"

#include "core/base/system.h"
#include "core/worker/in_place.h"
#include "core/worker/slack.h"

enum { DIRECT_ALIGNMENT = 4096, SEAM_SIDE = 8 };

static uint8_t *slot_data(const struct work *work, const struct slot *slot)
{
    return work->lane->queue->staging->slots[slot->number];
}

static struct batch *slot_batch(const struct work *work, const struct slot *slot)
{
    return &work->lane->queue->staging->batches[slot->number];
}

/* For a piece that the ring does not read: the slot has `got` so many of its bytes. */
static void set_read(const struct work *work, struct slot *slot, uint32_t got)
{
    struct extent *piece = &slot->claim.extents[0];
    piece->read = (struct read){piece->open->file.fd, slot_data(work, slot), piece->window.length,
                                got, piece->window.offset};
}

void slot_start_reads(struct work *work, struct slot *slot)
{
    for (size_t i = 0; i < slot->claim.count; i++) {
        struct extent *extent = &slot->claim.extents[i];
        bool cold = extent_is_cold(extent);
        if (!cold && can_copy_in_place(extent) &&
            copy_in_place(extent, 0, extent->window.length, slot_data(work, slot))) {
            set_read(work, slot, extent->window.length);
            continue;
        }
        /* A file that claims to be empty must prove it: those in /proc are not. */
        uint32_t size = MAX(extent->window.length, 1);
        extent->read = (struct read){
            .fd = cold ? extent->open->file.direct_fd : extent->open->file.fd,
            .into = slot_data(work, slot) + extent->window.staged,
            .size = cold ? (uint32_t)round_up(size, DIRECT_ALIGNMENT) : size,
            .offset = extent->window.offset,
            .at_once = !cold && extent->open->mapped,
            .pending = &slot->reads_pending,
        };
        reader_add(&work->lane->reader, &extent->read);
    }
    reader_submit(&work->lane->reader);
}

/* Whatever the ring left undone, for whatever reason, is read plainly through the page cache. */
static int finish_read(const struct work *work, const struct extent *extent)
{
    struct open_shard *open = extent->open;
    const struct read *read = &extent->read;
    uint32_t length = extent->window.length;
    if (read->got > length ||
        (!length && !work->lane->reader.has_ring && pread(read->fd, read->into, 1, 0) > 0))
        return -FILE_CHANGED;
    if (read->got < length && !read->got && read->fd == open->file.direct_fd)
        open->direct_refused = true;
    int result = read_exactly(open->file.fd, (char *)read->into + read->got, length - read->got,
                              read->offset + read->got);
    if (result < 0)
        return result == -ENODATA ? -FILE_CHANGED : result;

    /* The header that is hashed must be the one that the plan was made from. */
    const struct plan_shard *shard = open->shard;
    if (read->offset < shard->header_bytes &&
        memcmp(read->into, plan_text(&work->stream->plan, shard->header) + read->offset,
               MIN(length, shard->header_bytes - read->offset)) != 0)
        return -FILE_CHANGED;
    return 0;
}

static int submit_batch(struct work *work, struct slot *slot)
{
    work->fault.phase = PHASE_SUBMIT;
    enum delivery delivery = slot->relayed        ? DELIVER_RELAYED
                             : lanes_have_slack() ? DELIVER_WITH_SLACK
                                                  : DELIVER_WHOLE;
    TRY(work->backend->submit(work->lane->queue, slot->number, slot->staged_bytes, delivery,
                              &work->fault.error));
    slot->submitted = true;
    slot->staged_bytes = 0;
    return 0;
}

static int wait_for_batch(struct work *work, struct slot *slot)
{
    work->fault.phase = PHASE_RETIRE;
    slot->submitted = false;
    uint64_t start = now_ns();
    TRY(work->backend->wait(work->lane->queue, slot->number, &work->fault.error));
    work->waited += now_ns() - start;
    struct batch *batch = slot_batch(work, slot);
    if (!slot->digests_saved)
        memcpy(slot->digests, batch->digests, batch->tile_count * sizeof(struct digest));
    slot->digests_saved = true;
    batch->tile_count = batch->copy_count = 0;
    return 0;
}

static int add_copy(void *context, uint32_t rank, struct copy copy)
{
    struct work *work = context;
    struct batch *batch = slot_batch(work, work->filling);
    if (!work->stream->targets[rank])
        return 0;
    if (batch->copy_count == BATCH_COPIES) {
        if (work->filling->relayed)
            return -E2BIG; /* it cannot wait for a batch that has no bytes yet */
        TRY(submit_batch(work, work->filling));
        TRY(wait_for_batch(work, work->filling));
    }
    copy.target += work->stream->targets[rank];
    batch->copies[batch->copy_count++] = copy;
    return 0;
}

static int add_copies(struct work *work, const struct plan_shard *shard, struct window window)
{
    if (!work->stream->rank_count || !shard->move_count)
        return 0;
    return clip_moves(work->stream->plan.moves.at + shard->first_move, shard->move_count, window,
                      add_copy, work);
}

static size_t tile_count(const struct extent *extent)
{
    return MAX(1, divide_up(extent->window.length, TILE_BYTES));
}

static void add_tiles(struct batch *batch, const struct extent *extent)
{
    const struct window *window = &extent->window;
    for (uint32_t i = 0; i < tile_count(extent); i++)
        batch->tiles[batch->tile_count++] = (struct tile){
            .first_chunk = window->offset / BLAKE3_CHUNK + (uint64_t)i * TILE_CHUNKS,
            .source = window->staged + i * TILE_BYTES,
            .size = MIN(window->length - i * TILE_BYTES, TILE_BYTES),
            .root = extent->open->shard->file.size <= TILE_BYTES,
        };
}

/* Gives the seams at a piece's ends their bytes, and stages those that are now whole. */
static size_t stage_seams(struct work *work, struct slot *slot, struct window whole[2])
{
    const struct extent *piece = &slot->claim.extents[0];
    uint8_t *data = slot_data(work, slot);
    size_t count = 0;
    for (uint64_t after = 0; piece->open->seams && after < 2; after++) {
        uint64_t cut = piece->window.offset + after * piece->open->piece;
        if (!cut || cut >= piece->open->shard->file.size)
            continue;
        struct seam *seam = &piece->open->seams[cut / piece->open->piece];
        if (after)
            memcpy(seam->bytes, data + piece->window.length - SEAM_SIDE, SEAM_SIDE);
        else
            memcpy(seam->bytes + SEAM_SIDE, data, SEAM_SIDE);
        if (atomic_fetch_add(&seam->sides, 1) == 0)
            continue;
        uint32_t staged = (uint32_t)round_up(slot->staged_bytes, sizeof(seam->bytes));
        memcpy(data + staged, seam->bytes, sizeof(seam->bytes));
        slot->staged_bytes = staged + sizeof(seam->bytes);
        whole[count++] = (struct window){cut - SEAM_SIDE, sizeof(seam->bytes), staged, true};
    }
    return count;
}

static int describe_and_submit(struct work *work, struct slot *slot)
{
    struct batch *batch = slot_batch(work, slot);
    const struct extent *extents = slot->claim.extents;
    batch->tile_count = batch->copy_count = 0;
    slot->digests_saved = false;
    for (size_t i = 0; i < slot->claim.count; i++) {
        add_tiles(batch, &extents[i]);
        slot->staged_bytes = extents[i].window.staged + extents[i].window.length;
    }
    struct window seams[2];
    size_t seam_count = stage_seams(work, slot, seams);
    work->filling = slot;
    for (size_t i = 0; i < slot->claim.count; i++)
        TRY(add_copies(work, extents[i].open->shard, extents[i].window));
    for (size_t i = 0; i < seam_count; i++)
        TRY(add_copies(work, extents[0].open->shard, seams[i]));
    return submit_batch(work, slot);
}

static void finish_reads(struct work *work, struct slot *slot)
{
    for (size_t i = 0; i < slot->claim.count && !work->stream->stopped; i++) {
        const struct extent *extent = &slot->claim.extents[i];
        int result = finish_read(work, extent);
        if (result < 0)
            atomic_compare_exchange_strong(&extent->open->errnum, &(int){0}, -result);
        if (extent->open->sha256)
            sha256_add(extent->open->sha256, extent->read.into, extent->window.length);
    }
}

static void count_read(struct work *work, const struct slot *slot)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < slot->claim.count; i++)
        bytes += slot->claim.extents[i].window.length;
    if (!work->stream->stopped)
        stream_count_read(work->stream, bytes);
}

static void submit_unless_stopped(struct work *work, struct slot *slot)
{
    struct stream *stream = work->stream;
    pthread_rwlock_rdlock(&stream->submitting);
    int result = stream->stopped ? 0 : describe_and_submit(work, slot);
    pthread_rwlock_unlock(&stream->submitting);
    if (result < 0 && !(slot->relayed && result == -E2BIG))
        stream_stop(stream, &work->fault);
}

void slot_submit(struct work *work, struct slot *slot)
{
    finish_reads(work, slot);
    count_read(work, slot);
    submit_unless_stopped(work, slot);
}

bool slot_relay(struct work *work, struct slot *slot)
{
    if (work->backend->is_host || lanes_have_slack() || !relay_suits(&work->relay, &slot->claim))
        return false;
    slot->relayed = true;
    relay_prepare(slot_batch(work, slot));
    submit_unless_stopped(work, slot);
    slot->relayed = slot->submitted;
    if (!slot->relayed)
        return false;
    relay_piece(&work->relay, work->lane->queue->staging, slot->number, &slot->claim.extents[0]);
    count_read(work, slot);
    return true;
}

/* A piece whose batch starved is read plainly, which also shows what is wrong with its file. */
static int wait_for_slot(struct work *work, struct slot *slot)
{
    bool relayed = slot->relayed;
    slot->relayed = false;
    if (slot->submitted)
        TRY(wait_for_batch(work, slot));
    if (!relayed || !slot_batch(work, slot)->starved)
        return 0;
    relay_close(&work->relay);
    set_read(work, slot, 0);
    finish_reads(work, slot);
    submit_unless_stopped(work, slot);
    return slot->submitted ? wait_for_batch(work, slot) : 0;
}

void slot_retire(struct work *work, struct slot *slot)
{
    if (wait_for_slot(work, slot) < 0)
        stream_stop(work->stream, &work->fault);
    struct digest *tiles = slot->digests;
    for (size_t i = 0; i < slot->claim.count; i++) {
        const struct extent *extent = &slot->claim.extents[i];
        bool is_whole_shard = extent->window.length == extent->open->shard->file.size;
        struct digest digest = blake3_merge(tiles, tile_count(extent), is_whole_shard);
        tiles += tile_count(extent);
        supply_retire(extent, work->stream->stopped ? NULL : &digest);
    }
}

bool slot_is_with_device(const struct work *work, const struct slot *slot)
{
    return slot->submitted && !batch_is_done(slot_batch(work, slot));
}
