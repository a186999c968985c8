#include "fs/handles.h"

/* A handle's number is its place here plus one. */
static VECTOR(struct handle *) table;
static VECTOR(uint64_t) vacant;

struct handle *handle_new(const struct node *node)
{
    struct handle *handle = NEW(struct handle, 1);
    *handle =
        (struct handle){.node = node_id(node), .behaviour = node->type->behaviour, .data = ""};
    node_stat(node, &handle->status);
    if (!vacant.count) {
        PUSH(table, NULL);
        PUSH(vacant, table.count);
    }
    handle->number = vacant.at[--vacant.count];
    table.at[handle->number - 1] = handle;
    return handle;
}

struct handle *handle_numbered(uint64_t number)
{
    return number - 1 < table.count ? table.at[number - 1] : NULL;
}

void handle_free(struct handle *handle)
{
    table.at[handle->number - 1] = NULL;
    PUSH(vacant, handle->number);
    buffer_free(&handle->text);
    buffer_free(&handle->written);
    result_release(&handle->source.result);
    draft_release(&handle->draft);
    free(handle);
}

void handle_take_snapshot(struct handle *handle, const struct node *node)
{
    if (node->type->behaviour == RESIDENT) {
        handle->source = node_source(node);
        handle->size = rank_source_size(handle->source);
        result_hold(handle->source.result);
    } else if (node->type->borrow) {
        handle->data = node->type->borrow(node, &handle->size);
        handle->source.result = result_hold(as_job(node->item)->result);
    } else {
        node->type->show(node, &handle->text);
        handle->data = buffer_text(&handle->text);
        handle->size = handle->text.size;
    }
}

bool handle_stat(uint64_t node, struct stat *status)
{
    EACH (handle, table)
        if (*handle && (*handle)->node == node) {
            *status = (*handle)->status;
            return true;
        }
    return false;
}
