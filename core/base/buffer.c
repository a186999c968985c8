#include "core/base/buffer.h"

#include <stdarg.h>

void *buffer_extend(struct buffer *buffer, size_t size)
{
    if (!buffer->data || size >= buffer->room - buffer->size) {
        buffer->room = MAX(buffer->size + size + 64, buffer->room * 2);
        buffer->data = reallocate(buffer->data, buffer->room, 1);
    }
    char *added = buffer->data + buffer->size;
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return added;
}

void buffer_add(struct buffer *buffer, const void *data, size_t size)
{
    if (size)
        memcpy(buffer_extend(buffer, size), data, size);
}

void buffer_puts(struct buffer *buffer, const char *text)
{
    buffer_add(buffer, text, strlen(text));
}

void buffer_printf(struct buffer *buffer, const char *pattern, ...)
{
    char line[256];
    va_list arguments;
    va_start(arguments, pattern);
    size_t length = (size_t)vsnprintf(line, sizeof(line), pattern, arguments);
    va_end(arguments);
    if (length < sizeof(line)) {
        buffer_add(buffer, line, length);
        return;
    }
    va_start(arguments, pattern);
    vsnprintf(buffer_extend(buffer, length), length + 1, pattern, arguments);
    va_end(arguments);
}

void buffer_cut(struct buffer *buffer, size_t size)
{
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

void buffer_drop_front(struct buffer *buffer, size_t size)
{
    if (!size)
        return;
    memmove(buffer->data, buffer->data + size, buffer->size - size);
    buffer_cut(buffer, buffer->size - size);
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}
