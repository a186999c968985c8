#include "core/base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "core/base/error.h"
#include "core/base/text.h"

#define ALL_SEALS (F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL)

int read_all(int fd, size_t limit, struct buffer *out)
{
    for (size_t start = out->size;;) {
        size_t held = out->size, step = MAX(4096, held - start);
        ssize_t got = read(fd, buffer_extend(out, step), step);
        buffer_cut(out, held + (size_t)MAX(got, 0));
        if (got < 0 && errno != EINTR)
            return -errno;
        if (out->size - start > limit)
            return -EFBIG;
        if (got == 0)
            return 0;
    }
}

int read_file(const char *path, size_t limit, struct buffer *out)
{
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? -errno : read_all(fd, limit, out);
}

int read_exactly(int fd, void *data, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;) {
        ssize_t got =
            TEMP_FAILURE_RETRY(pread(fd, (char *)data + done, size - done, (off_t)(offset + done)));
        if (got <= 0)
            return got ? -errno : -ENODATA;
        done += (size_t)got;
    }
    return 0;
}

int write_all(int fd, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t put = TEMP_FAILURE_RETRY(write(fd, (const char *)data + done, size - done));
        if (put < 0)
            return -errno;
        done += (size_t)put;
    }
    return 0;
}

int make_directories(const char *path, mode_t mode)
{
    AUTO_FREE char *prefix = format("%s/", path);
    for (char *slash = strchr(prefix + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(prefix, slash[1] ? 0755 : mode) < 0 && errno != EEXIST)
            return -errno;
        *slash = '/';
    }
    return 0;
}

int write_file_atomically(const char *path, const void *data, size_t size, bool replace)
{
    AUTO_FREE char *temporary = format("%s~XXXXXX", path);
    AUTO_CLOSE int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return -errno;
    int result = write_all(fd, data, size);
    if (result == 0 && (fsync(fd) < 0 || (replace ? rename : link)(temporary, path) < 0))
        result = -errno;
    unlink(temporary);
    TRY(result);

    AUTO_FREE char *parent = directory_name(path);
    AUTO_CLOSE int directory = open(*parent ? parent : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return directory < 0 || fsync(directory) < 0 ? -errno : 0;
}

int memory_file(const char *name, uint64_t size)
{
    AUTO_CLOSE int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, (off_t)size) < 0)
        return -errno;
    return take_fd(&fd);
}

int sealed_file(const char *name, const void *data, size_t size)
{
    AUTO_CLOSE int fd = memory_file(name, 0);
    TRY(fd);
    TRY(write_all(fd, data, size));
    TRY(seal(fd));
    return take_fd(&fd);
}

int seal(int fd)
{
    return fcntl(fd, F_ADD_SEALS, ALL_SEALS) < 0 ? -errno : 0;
}

bool is_sealed(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & ALL_SEALS) == ALL_SEALS;
}

int mapping_open(struct mapping *mapping, int fd, bool writable)
{
    AUTO_CLOSE int owned = fd;
    struct stat status;
    if (fstat(fd, &status) < 0)
        return -errno;
    /* Kernels before 6.7 refuse even a read-only shared mapping of a sealed file. */
    void *data = mmap(NULL, (size_t)status.st_size, writable ? PROT_READ | PROT_WRITE : PROT_READ,
                      writable ? MAP_SHARED : MAP_PRIVATE, fd, 0);
    if (data == MAP_FAILED)
        return -errno;
    *mapping = (struct mapping){data, (size_t)status.st_size, take_fd(&owned)};
    return 0;
}

void mapping_close(struct mapping *mapping)
{
    if (mapping->data) {
        munmap(mapping->data, mapping->size);
        close(mapping->fd);
    }
    *mapping = (struct mapping){0};
}
