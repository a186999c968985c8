/* Fails the Nth operation of one kind in one process of a mount. $SHARDFS_FAULTS names a file that
 * holds this struct, which the test and every process map. */
#pragma once

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "core/base/child.h"

enum fault_kind { FAULT_NONE, FAULT_ALLOCATION, FAULT_READ, FAULT_DRIVER_CALL };

struct faults {
    _Atomic int64_t kind, left; /* the operation that takes `left` from 1 to 0 fails */
    int64_t pid;                /* or 0 for any process in the role */
    char role[16];
    char victim[64]; /* the function that failed */
    char only[64];   /* the function whose calls count, or "" for any that is not ignored */
    char ignored[32][64];
};

/* These allocate nothing, since the allocator calls them. */

static inline struct faults *faults_open(void)
{
    const char *path = getenv("SHARDFS_FAULTS");
    AUTO_CLOSE int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *file = mmap(NULL, sizeof(struct faults), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return file == MAP_FAILED ? NULL : file;
}

/* From what glibc gives a library's constructor. "" in the keeper, and in other programs. */
static inline const char *role_in(int argc, char **argv)
{
    size_t length = strlen(ROLE_OPTION);
    return argc == 2 && strncmp(argv[1], ROLE_OPTION, length) == 0 ? argv[1] + length : "";
}

static inline bool call_counts(const struct faults *faults, const char *function)
{
    for (size_t i = 0; i < COUNT(faults->ignored) && *faults->ignored[i]; i++)
        if (equal(faults->ignored[i], function))
            return false;
    return !*faults->only || equal(faults->only, function);
}

static inline bool fault_is_due(struct faults *faults, const char *role, enum fault_kind kind,
                                const char *function)
{
    if (!faults || faults->kind != kind || !equal(faults->role, role) ||
        (faults->pid && faults->pid != getpid()) || !call_counts(faults, function) ||
        faults->left-- != 1)
        return false;
    strncpy(faults->victim, function, sizeof(faults->victim) - 1);
    return true;
}
