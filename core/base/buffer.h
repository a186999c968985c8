/* A growable run of bytes. All zeros is an empty buffer; a NUL always follows the content. */
#pragma once

#include "core/base/util.h"

struct buffer {
    char *data;
    size_t size, room;
};

#define AUTO_BUFFER SCOPED(buffer_free) struct buffer

/* Appends `size` bytes for the caller to fill. The pointer holds until the next append. */
void *buffer_extend(struct buffer *buffer, size_t size) __attribute__((returns_nonnull));
void buffer_add(struct buffer *buffer, const void *data, size_t size);
void buffer_puts(struct buffer *buffer, const char *text);
void buffer_printf(struct buffer *buffer, const char *pattern, ...) PRINTF(2);
void buffer_cut(struct buffer *buffer, size_t size);
void buffer_drop_front(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);

static inline const char *buffer_text(const struct buffer *buffer)
{
    return buffer->data ? buffer->data : "";
}
