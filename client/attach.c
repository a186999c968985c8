#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/internal.h"

static _Thread_local char last_error[1280];

int client_fail(int errnum, const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(last_error, sizeof(last_error), pattern, arguments);
    va_end(arguments);
    return -errnum;
}

EXPORT const char *shardfs_error(void)
{
    return last_error;
}

/* A socket's path holds 107 bytes, so the directory is reached through a descriptor. */
static int connect_to(struct shardfs_rank *rank, const char *job)
{
    int directory = open(job, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return client_fail(errno, "%s: %s", job, strerror(errno));
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d/attach", directory);
    rank->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int errnum = 0;
    if (rank->socket < 0 || connect(rank->socket, (struct sockaddr *)&address, sizeof(address)) < 0)
        errnum = errno;
    int absent = errnum == ENOENT || errnum == ECONNREFUSED;
    int is_job = absent && faccessat(directory, "manifest", F_OK, 0) == 0;
    close(directory);
    if (is_job)
        return client_fail(EAGAIN, "%s has no tensors yet; read its wait file first", job);
    return errnum ? client_fail(errnum, "%s/attach: %s", job, strerror(errnum)) : 0;
}

static int ask(int socket, unsigned number, struct attach_reply *reply, int fds[2])
{
    struct attach_request request = {ATTACH_MAGIC, ATTACH_VERSION, number};
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(2 * sizeof(int))];
    } rights;
    struct msghdr packet = {.msg_iov = &(struct iovec){reply, sizeof(*reply)},
                            .msg_iovlen = 1,
                            .msg_control = &rights,
                            .msg_controllen = sizeof(rights)};
    ssize_t got = TEMP_FAILURE_RETRY(send(socket, &request, sizeof(request), MSG_NOSIGNAL));
    if (got > 0)
        got = TEMP_FAILURE_RETRY(recvmsg(socket, &packet, MSG_CMSG_CLOEXEC | MSG_WAITALL));
    if (got > 0 && CMSG_FIRSTHDR(&packet))
        memcpy(fds, rights.space + CMSG_LEN(0), rights.header.cmsg_len - CMSG_LEN(0));
    if (got != sizeof(*reply) || reply->magic != ATTACH_MAGIC)
        return client_fail(EPROTO, "the mount closed the connection without an answer");
    if (reply->errnum)
        return client_fail(reply->errnum, "%.*s", (int)sizeof(reply->message), reply->message);
    return fds[1] < 0 ? client_fail(EMFILE, "no descriptor is free for the rank's memory") : 0;
}

static int map_private(int fd, size_t size, int protection, char **into)
{
    void *address = mmap(NULL, size, protection, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    if (address == MAP_FAILED) {
        client_fail(errno, "cannot map the rank: %s", strerror(errno));
        return -ENOMEM;
    }
    *into = address;
    return 0;
}

static int compare_names(const void *left, const void *right)
{
    const struct shardfs_tensor *a = *(const struct shardfs_tensor *const *)left;
    const struct shardfs_tensor *b = *(const struct shardfs_tensor *const *)right;
    if (a->name_length != b->name_length)
        return a->name_length < b->name_length ? -1 : 1;
    return memcmp(a->name, b->name, a->name_length);
}

static int read_table(struct shardfs_rank *rank, const struct attach_reply *reply, int fd)
{
    struct stat status;
    if (fstat(fd, &status) < 0)
        return client_fail(errno, "cannot read the tensor table: %s", strerror(errno));
    rank->table_size = (size_t)status.st_size;
    int result = map_private(fd, rank->table_size, PROT_READ, &rank->table);
    if (result < 0)
        return result;
    rank->tensors = calloc(reply->tensor_count + 1, sizeof(*rank->tensors));
    rank->by_name = calloc(reply->tensor_count + 1, sizeof(void *));
    if (!rank->tensors || !rank->by_name)
        return client_fail(ENOMEM, "out of memory");

    const struct attach_tensor *rows = (const void *)rank->table;
    const int64_t *extents = (const void *)(rows + reply->tensor_count);
    const char *names = (const char *)(extents + reply->extent_count);
    for (; rank->count < reply->tensor_count; rank->count++) {
        const struct attach_tensor *row = &rows[rank->count];
        rank->tensors[rank->count] = (struct shardfs_tensor){
            names + row->name, row->name_length,           row->dtype, extents + row->shape,
            row->dims,         rank->memory + row->offset, row->bytes};
        rank->by_name[rank->count] = &rank->tensors[rank->count];
    }
    qsort(rank->by_name, rank->count, sizeof(void *), compare_names);
    return 0;
}

EXPORT int shardfs_attach(const char *job_directory, unsigned number,
                          struct shardfs_rank **attached)
{
    struct shardfs_rank *rank = malloc(sizeof(*rank));
    if (!rank)
        return client_fail(ENOMEM, "out of memory");
    *rank = (struct shardfs_rank){.references = 1, .socket = -1, .ordinal = -1};
    struct attach_reply reply = {0};
    int fds[2] = {-1, -1};
    int result = connect_to(rank, job_directory);
    if (result == 0)
        result = ask(rank->socket, number, &reply, fds);
    rank->size = reply.size;
    if (result == 0)
        result = reply.kind == ATTACH_CUDA
                     ? gpu_map(rank, reply.uuid, fds[1])
                     : map_private(fds[1], rank->size, PROT_READ | PROT_WRITE, &rank->memory);
    if (result == 0)
        result = read_table(rank, &reply, fds[0]);
    for (int i = 0; i < 2 && fds[i] >= 0; i++)
        close(fds[i]);
    if (result < 0)
        shardfs_detach(rank);
    else
        *attached = rank;
    return result;
}

EXPORT void shardfs_detach(struct shardfs_rank *rank)
{
    if (!rank || --rank->references)
        return;
    if (rank->ordinal >= 0)
        gpu_unmap(rank);
    else if (rank->memory)
        munmap(rank->memory, rank->size);
    if (rank->table)
        munmap(rank->table, rank->table_size);
    if (rank->socket >= 0)
        close(rank->socket);
    free(rank->tensors);
    free(rank->by_name);
    free(rank);
}

EXPORT int shardfs_device(const struct shardfs_rank *rank)
{
    return rank->ordinal;
}

EXPORT size_t shardfs_count(const struct shardfs_rank *rank)
{
    return rank->count;
}

EXPORT const struct shardfs_tensor *shardfs_at(const struct shardfs_rank *rank, size_t index)
{
    return index < rank->count ? &rank->tensors[index] : NULL;
}

EXPORT const struct shardfs_tensor *shardfs_find(const struct shardfs_rank *rank, const char *name)
{
    const struct shardfs_tensor *wanted = &(struct shardfs_tensor){name, strlen(name)};
    const struct shardfs_tensor **found =
        bsearch(&wanted, rank->by_name, rank->count, sizeof(void *), compare_names);
    return found ? *found : NULL;
}
