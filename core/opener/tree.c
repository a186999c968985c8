/* Lists every regular file below a directory, in bytewise order of path. Symlinks to files are
 * followed; symlinks to directories, dangling ones and special files are passed over. */
#include <fcntl.h>

#include "core/base/text.h"
#include "core/opener/listing.h"
#include "core/route/share.h"

struct entry {
    char *path;
    struct stat status;
    int result;
};

struct walk {
    const struct view *view;
    VECTOR(struct entry) found;
    VECTOR(char *) pending;
};

static int compare_entries(const void *a, const void *b)
{
    return strcmp(((const struct entry *)a)->path, ((const struct entry *)b)->path);
}

static void visit(struct walk *walk, DIR *directory, const char *parent, const char *name)
{
    struct entry entry = {.path = path_join(parent, name)};
    if (fstatat(dirfd(directory), name, &entry.status, AT_SYMLINK_NOFOLLOW) < 0) {
        entry.result = -errno;
    } else if (S_ISDIR(entry.status.st_mode)) {
        PUSH(walk->pending, entry.path);
        return;
    } else if (S_ISLNK(entry.status.st_mode)) {
        entry.result = view_stat(walk->view, entry.path, &entry.status);
    }
    bool dangling = entry.result == -ENOENT || entry.result == -ELOOP || entry.result == -ENOTDIR;
    if (entry.result ? !dangling : S_ISREG(entry.status.st_mode))
        PUSH(walk->found, entry);
    else
        free(entry.path);
}

static int read_directory(struct walk *walk, const char *path)
{
    DIR *directory;
    TRY(view_open_directory(walk->view, path, &directory));
    struct dirent *entry;
    while (errno = 0, walk->found.count <= MAX_SHARDS && (entry = readdir(directory)))
        if (!equal(entry->d_name, ".") && !equal(entry->d_name, ".."))
            visit(walk, directory, path, entry->d_name);
    int result = -errno;
    closedir(directory);
    return result;
}

void list_tree(struct listing *listing, const char *path)
{
    struct walk walk = {.view = listing->view};
    PUSH(walk.pending, format("%s", path));
    while (walk.pending.count) {
        AUTO_FREE char *directory = walk.pending.at[--walk.pending.count];
        int result = read_directory(&walk, directory);
        if (result < 0)
            PUSH(walk.found, (struct entry){.path = TAKE(directory), .result = result});
    }
    SORT(walk.found, compare_entries);
    EACH (entry, walk.found) {
        if (entry->result < 0)
            list_problem(listing, entry->path, view_cause(entry->result));
        else
            list_file(listing, entry->path, &entry->status);
        free(entry->path);
    }
    free(walk.found.at);
    free(walk.pending.at);
}
