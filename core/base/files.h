/* Whole-file I/O and memory files. Calls return a negative errno and may block. Any thread. */
#pragma once

#include "core/base/buffer.h"

/* Appends the rest of the file to `out`; -EFBIG past `limit` bytes. */
int read_all(int fd, size_t limit, struct buffer *out);
int read_file(const char *path, size_t limit, struct buffer *out);
int read_exactly(int fd, void *data, size_t size, uint64_t offset); /* -ENODATA at an early end */
int write_all(int fd, const void *data, size_t size);
int make_directories(const char *path, mode_t mode);

/* Writes a file of mode 0600 so that a crash leaves the old content or the new.
 * Without `replace`, an existing file is kept and the result is -EEXIST. */
int write_file_atomically(const char *path, const void *data, size_t size, bool replace);

/* A memfd of `size` zero bytes that can be sealed, and one that is sealed with its content. */
int memory_file(const char *name, uint64_t size);
int sealed_file(const char *name, const void *data, size_t size);
int seal(int fd);
bool is_sealed(int fd);

/* A whole memory file, mapped shared. All zeros is an unused one. It owns its descriptor. */
struct mapping {
    void *data;
    size_t size;
    int fd;
};
int mapping_open(struct mapping *mapping, int fd, bool writable); /* takes fd, even on failure */
void mapping_close(struct mapping *mapping);
