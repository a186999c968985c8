/* Preloaded into a mount, it fails allocations and reads as faults.h says.
 *
 * $SHARDFS_REFUSE makes the machine refuse something all the time:
 *   io_uring     a seccomp filter denies it to workers, as Docker's default profile does
 *   direct-open  opening with O_DIRECT gives EINVAL
 *   direct-read  the kernel gives EINVAL for each direct read, which is made unaligned
 * Each refused open or read is reported on stderr, so that a test knows that it happened. */
#undef _FORTIFY_SOURCE
#include "tests/drivers/faults.h"

#include <dirent.h>
#include <dlfcn.h>
#include <liburing.h>
#include <linux/filter.h>
#include <linux/openat2.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static struct faults *faults;
static const char *role = "", *refused = "";

/* The definition that this library hides. */
#define NEXT(function)                                                                             \
    __extension__({                                                                                \
        static __typeof__(function) *_Atomic next;                                                 \
        if (!next)                                                                                 \
            next = (__typeof__(function) *)dlsym(RTLD_NEXT, #function);                            \
        atomic_load(&next);                                                                        \
    })

static void deny_io_uring(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, SYS_io_uring_setup, 0, 2),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, SYS_io_uring_register, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}) < 0)
        abort();
}

__attribute__((constructor)) static void start(int argc, char **argv)
{
    const char *wanted = getenv("SHARDFS_REFUSE");
    refused = wanted ? wanted : "";
    role = role_in(argc, argv);
    faults = faults_open();
    if (equal(role, "worker") && equal(refused, "io_uring"))
        deny_io_uring();
}

/* A sanitizer calls this for each new thread, and cannot survive its failure. */
static _Thread_local bool spared __attribute__((tls_model("initial-exec")));

int pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes)
{
    spared = true;
    int result = NEXT(pthread_getattr_np)(thread, attributes);
    spared = false;
    return result;
}

static bool fails(enum fault_kind kind, const char *function)
{
    if (spared || !fault_is_due(faults, role, kind, function))
        return false;
    errno = kind == FAULT_ALLOCATION ? ENOMEM : EIO;
    return true;
}

#define ALLOCATES(function, ...)                                                                   \
    (fails(FAULT_ALLOCATION, #function) ? NULL : NEXT(function)(__VA_ARGS__))

void *malloc(size_t size)
{
    return ALLOCATES(malloc, size);
}

void *calloc(size_t count, size_t size)
{
    return ALLOCATES(calloc, count, size);
}

void *realloc(void *old, size_t size)
{
    return ALLOCATES(realloc, old, size);
}

/* glibc's calls realloc(), but a sanitizer's does not. */
void *reallocarray(void *old, size_t count, size_t size)
{
    size_t bytes;
    return realloc(old, __builtin_mul_overflow(count, size, &bytes) ? SIZE_MAX / 2 : bytes);
}

void *aligned_alloc(size_t alignment, size_t size)
{
    return ALLOCATES(aligned_alloc, alignment, size);
}

int memfd_create(const char *name, unsigned flags)
{
    return fails(FAULT_ALLOCATION, "memfd_create") ? -1 : NEXT(memfd_create)(name, flags);
}

void *mmap64(void *address, size_t size, int protection, int flags, int fd, off64_t offset)
{
    return fails(FAULT_ALLOCATION, "mmap")
               ? MAP_FAILED
               : NEXT(mmap64)(address, size, protection, flags, fd, offset);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument)
{
    return fails(FAULT_ALLOCATION, "pthread_create")
               ? EAGAIN
               : NEXT(pthread_create)(thread, attributes, run, argument);
}

static bool read_fails(int fd, const char *function)
{
    struct stat status;
    return faults && faults->kind == FAULT_READ && fstat(fd, &status) == 0 &&
           S_ISREG(status.st_mode) && fails(FAULT_READ, function);
}

ssize_t read(int fd, void *data, size_t size)
{
    return read_fails(fd, "read") ? -1 : NEXT(read)(fd, data, size);
}

ssize_t pread64(int fd, void *data, size_t size, off64_t offset)
{
    return read_fails(fd, "pread") ? -1 : NEXT(pread64)(fd, data, size, offset);
}

struct dirent64 *readdir64(DIR *directory)
{
    return fails(FAULT_READ, "readdir") ? NULL : NEXT(readdir64)(directory);
}

int io_uring_submit(struct io_uring *ring)
{
    for (unsigned at = ring->sq.sqe_head; at != ring->sq.sqe_tail; at++) {
        struct io_uring_sqe *entry = &ring->sq.sqes[at & *ring->sq.kring_mask];
        if (equal(refused, "direct-read") && fcntl(entry->fd, F_GETFL) & O_DIRECT) {
            fputs("faults: refused a direct read\n", stderr);
            entry->off++;
        }
        if (fails(FAULT_READ, "io_uring"))
            entry->fd = -1;
    }
    return NEXT(io_uring_submit)(ring);
}

/* glibc has no wrapper for openat2. */
long syscall(long number, ...)
{
    long with[6];
    va_list arguments;
    va_start(arguments, number);
    for (size_t i = 0; i < COUNT(with); i++)
        with[i] = va_arg(arguments, long);
    va_end(arguments);
    if (number == SYS_openat2 && equal(refused, "direct-open") &&
        ((const struct open_how *)with[2])->flags & O_DIRECT) {
        fputs("faults: refused a direct open\n", stderr);
        errno = EINVAL;
        return -1;
    }
    if (number == SYS_openat2 && fails(FAULT_READ, "openat2"))
        return -1;
    return NEXT(syscall)(number, with[0], with[1], with[2], with[3], with[4], with[5]);
}
