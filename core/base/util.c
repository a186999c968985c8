#include "core/base/util.h"

#include <stdarg.h>

void out_of_memory(void)
{
    fputs("shardfs: out of memory\n", stderr);
    _exit(ENOMEM);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(MAX(count, 1), MAX(size, 1));
    if (!memory)
        out_of_memory();
    return memory;
}

void *reallocate(void *old, size_t count, size_t size)
{
    void *memory = reallocarray(old, MAX(count, 1), MAX(size, 1));
    if (!memory)
        out_of_memory();
    return memory;
}

void *duplicate(const void *data, size_t size)
{
    char *copy = reallocate(NULL, size + 1, 1);
    if (size)
        memcpy(copy, data, size);
    copy[size] = '\0';
    return copy;
}

char *format(const char *pattern, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, pattern);
    int length = vasprintf(&text, pattern, arguments);
    va_end(arguments);
    if (length < 0)
        out_of_memory();
    return text;
}

void *vector_make_room(void *at, size_t count, size_t *room, size_t size)
{
    if (at && count < *room)
        return at;
    *room = MAX(8, *room * 2);
    return reallocate(at, *room, size);
}
