#include "core/opener/view.h"

#include <fcntl.h>
#include <glob.h>
#include <linux/openat2.h>
#include <sys/syscall.h>

#include "core/base/error.h"
#include "core/base/files.h"
#include "core/base/text.h"

#define NOT_REGULAR EBADFD
#define NO_CWD ENOLINK

enum { MAX_GLOB_ENTRIES = 1 << 21 };

const char *view_cause(int result)
{
    switch (-result) {
    case EDEADLK:
        return "it is inside the shardfs mount itself; copy it out first";
    case NOT_REGULAR:
        return "not a regular file (a FIFO, socket or device)";
    case NO_CWD:
        return "the writer's working directory cannot be reached; give an absolute path";
    case ENOSYS:
        return "openat2 is unavailable; shardfs needs Linux 5.6";
    case EFBIG:
        return "it is larger than the limit for a file of its kind";
    case E2BIG:
        return "the pattern searches more than the limit of 2097152 directory entries";
    default:
        return strerror(-result);
    }
}

bool view_is_absent(int result)
{
    static const int causes[] = {ENOENT, ENOTDIR, EISDIR,  ELOOP,
                                 EACCES, EPERM,   EDEADLK, NOT_REGULAR};
    for (size_t i = 0; i < COUNT(causes); i++)
        if (result == -causes[i])
            return true;
    return false;
}

void names_free(struct names *names)
{
    EACH (name, names->list)
        free(*name);
    free(names->list.at);
    *names = (struct names){0};
}

int view_open(const struct view *view, const char *path, int flags)
{
    if (*path != '/' && !*view->cwd)
        return -NO_CWD;
    AUTO_FREE char *joined = *path == '/' ? NULL : path_join(view->cwd, path);
    struct open_how how = {.flags = (uint64_t)(flags | O_CLOEXEC),
                           .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS};
    /* EAGAIN: a rename or mount somewhere raced with a ".." in the path. */
    long fd = -1;
    errno = EAGAIN;
    for (int tries = 0; fd < 0 && (errno == EAGAIN || errno == EINTR) && tries < 1000; tries++)
        fd = syscall(SYS_openat2, view->root, joined ? joined : path, &how, sizeof(how));
    return fd < 0 ? -errno : (int)fd;
}

int view_stat(const struct view *view, const char *path, struct stat *status)
{
    AUTO_CLOSE int fd = view_open(view, path, O_PATH);
    TRY(fd);
    if (fstat(fd, status) < 0)
        return -errno;
    return status->st_dev == view->own_mount ? -EDEADLK : 0;
}

int require_regular(const struct stat *status)
{
    return S_ISREG(status->st_mode) ? 0 : S_ISDIR(status->st_mode) ? -EISDIR : -NOT_REGULAR;
}

int view_open_file(const struct view *view, const char *path, struct stat *status)
{
    TRY(view_stat(view, path, status));
    TRY(require_regular(status));
    return view_open(view, path, O_RDONLY | O_NOCTTY);
}

int view_read(const struct view *view, const char *path, size_t limit, struct buffer *out)
{
    struct stat status;
    AUTO_CLOSE int fd = view_open_file(view, path, &status);
    TRY(fd);
    return (uint64_t)status.st_size > limit ? -EFBIG : read_all(fd, limit, out);
}

int view_read_link(const struct view *view, const char *path, struct buffer *out)
{
    AUTO_CLOSE int fd = view_open(view, path, O_PATH | O_NOFOLLOW);
    TRY(fd);
    char target[PATH_MAX];
    ssize_t length = readlinkat(fd, "", target, sizeof(target));
    if (length < 0)
        return -errno;
    buffer_add(out, target, (size_t)length);
    return 0;
}

int view_open_directory(const struct view *view, const char *path, DIR **directory)
{
    struct stat status;
    TRY(view_stat(view, path, &status));
    int fd = view_open(view, path, O_RDONLY | O_DIRECTORY);
    TRY(fd);
    *directory = fdopendir(fd);
    if (!*directory)
        out_of_memory();
    return 0;
}

int view_list(const struct view *view, const char *path, struct names *names)
{
    DIR *directory;
    TRY(view_open_directory(view, path, &directory));
    for (struct dirent *entry; errno = 0, (entry = readdir(directory));)
        if (!equal(entry->d_name, ".") && !equal(entry->d_name, ".."))
            PUSH(names->list, format("%s", entry->d_name));
    int result = -errno;
    closedir(directory);
    SORT(names->list, compare_strings);
    return result;
}

/* glob(3) passes no context to its callbacks. */
static _Thread_local struct globbing {
    const struct view *view;
    size_t entries;
    int failure;
} globbing;

/* As in a shell, what is absent or closed to the caller is no match. Any other failure could hide
 * one, and ends the search. */
static void glob_met(int result)
{
    if (result < 0 && !globbing.failure && !view_is_absent(result))
        globbing.failure = result;
    errno = -result;
}

static void *glob_open(const char *path)
{
    DIR *directory = NULL;
    glob_met(globbing.failure ? globbing.failure
                              : view_open_directory(globbing.view, path, &directory));
    return directory;
}

static struct dirent *glob_read(void *directory)
{
    errno = ++globbing.entries > MAX_GLOB_ENTRIES ? E2BIG : 0;
    struct dirent *entry = errno ? NULL : readdir(directory);
    if (!entry)
        glob_met(-errno);
    return entry;
}

static void glob_close(void *directory)
{
    closedir(directory);
}

static int glob_stat_with(const char *path, int flags, struct stat *status)
{
    AUTO_CLOSE int fd =
        globbing.failure ? globbing.failure : view_open(globbing.view, path, O_PATH | flags);
    if (fd >= 0)
        return fstat(fd, status);
    glob_met(fd);
    return -1;
}

static int glob_stat(const char *path, struct stat *status)
{
    return glob_stat_with(path, 0, status);
}

static int glob_lstat(const char *path, struct stat *status)
{
    return glob_stat_with(path, O_NOFOLLOW, status);
}

int view_glob(const struct view *view, const char *pattern, struct names *paths)
{
    glob_t found = {.gl_opendir = glob_open,
                    .gl_readdir = glob_read,
                    .gl_closedir = glob_close,
                    .gl_stat = glob_stat,
                    .gl_lstat = glob_lstat};
    globbing = (struct globbing){view};
    int result = glob(pattern, GLOB_ALTDIRFUNC | GLOB_NOSORT, NULL, &found);
    if (result == GLOB_NOSPACE)
        out_of_memory();
    for (size_t i = 0; result == 0 && i < found.gl_pathc; i++)
        PUSH(paths->list, format("%s", found.gl_pathv[i]));
    globfree(&found);
    SORT(paths->list, compare_strings);
    return globbing.failure;
}
