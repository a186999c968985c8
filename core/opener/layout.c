#include "core/opener/layout.h"

#include "core/base/text.h"

#define MAX_INDEX_BYTES (512 * MIB)

void list_index(struct listing *listing, const char *path)
{
    AUTO_BUFFER text = {0};
    struct listed_index listed = {0};
    struct error error;
    if (view_read_document(listing->view, path, MAX_INDEX_BYTES, &text, &error) < 0 ||
        index_parse(buffer_text(&text), text.size, &listed.index, &error) < 0) {
        list_problem(listing, path, error.text);
        index_free(&listed.index);
        return;
    }
    AUTO_FREE char *directory = directory_name(path);
    listed.path = format("%s", path);
    listed.shards = NEW(uint32_t, listed.index.files.count);
    for (size_t i = 0; i < listed.index.files.count; i++) {
        AUTO_FREE char *file = path_join(directory, listed.index.files.at[i]);
        listed.shards[i] = list_file(listing, file, NULL);
    }
    PUSH(listing->indexes, listed);
}

char *main_snapshot(const struct view *view, const char *path)
{
    AUTO_FREE char *ref = path_join(path, "refs/main");
    AUTO_BUFFER text = {0};
    if (view_read(view, ref, KIB, &text) < 0)
        return NULL;
    AUTO_FREE char *snapshot = format("snapshots/%s", trim(text.data));
    return path_join(path, snapshot);
}

static void explain_empty(struct listing *listing, const char *path, const struct names *names)
{
    const char *cause = "it holds no *.safetensors file and no index";
    EACH (name, names->list) {
        if (ends_with(*name, ".bin") || ends_with(*name, ".pt") || ends_with(*name, ".pth"))
            cause = "it holds a PyTorch checkpoint and no safetensors; convert it first";
        else if (ends_with(*name, ".gguf"))
            cause = "it holds GGUF and no safetensors; convert it, or use format=raw";
        else if (equal(*name, "model_index.json"))
            cause = "it holds a pipeline of several models; name one model's folder";
        else if (equal(*name, "snapshots"))
            cause = "this cache folder has no refs/main; name one of its snapshots";
    }
    list_problem(listing, path, cause);
}

static void list_folder(struct listing *listing, const char *path, const struct names *names)
{
    const char *index = NULL;
    size_t indexes = 0, shards = 0;
    EACH (name, names->list) {
        if (**name == '.' || !ends_with(*name, ".safetensors.index.json"))
            continue;
        index = *name;
        indexes = equal(index, "model.safetensors.index.json") ? 1 : indexes + 1;
        if (equal(index, "model.safetensors.index.json"))
            break;
    }
    if (indexes > 1) {
        list_problem(listing, path, "it holds several indexes; name the one to load");
        return;
    }
    if (index) {
        AUTO_FREE char *file = path_join(path, index);
        list_index(listing, file);
        return;
    }
    EACH (name, names->list)
        if (**name != '.' && ends_with(*name, ".safetensors")) {
            AUTO_FREE char *file = path_join(path, *name);
            list_file(listing, file, NULL);
            shards++;
        }
    if (!shards)
        explain_empty(listing, path, names);
}

void list_checkpoint(struct listing *listing, const char *path)
{
    AUTO_FREE char *snapshot = main_snapshot(listing->view, path);
    const char *folder = snapshot ? snapshot : path;
    AUTO_NAMES names = {0};
    int result = view_list(listing->view, folder, &names);
    if (result < 0)
        list_problem(listing, folder, view_cause(result));
    else
        list_folder(listing, folder, &names);
}

static bool parse_sha256(const char *text, struct digest *digest)
{
    return strcspn(text, "\r\n") == 2 * sizeof(*digest) &&
           parse_hex(text, digest->bytes, sizeof(*digest));
}

/* In the cache, a file is a symlink to blobs/SHA256. */
static bool sum_from_cache(const struct view *view, const char *path, struct digest *digest)
{
    AUTO_FREE char *link = format("%s", path);
    for (int hops = 0; hops < 8; hops++) {
        AUTO_BUFFER target = {0};
        if (view_read_link(view, link, &target) < 0)
            break;
        AUTO_FREE char *directory = directory_name(link);
        free(link);
        link = path_join(directory, target.data);
        if (strstr(link, "blobs/") && parse_sha256(base_name(link), digest))
            return true;
    }
    return false;
}

/* In a download folder, the second line of .cache/huggingface/download/FILE.metadata has it. */
static bool sum_from_download(const struct view *view, const char *path, struct digest *digest)
{
    AUTO_FREE char *whole = path_join(view->cwd, path);
    for (size_t cut = strlen(whole); cut-- > 0;) {
        if (whole[cut] != '/')
            continue;
        AUTO_FREE char *record =
            format("%.*s/.cache/huggingface/download%s.metadata", (int)cut, whole, whole + cut);
        AUTO_BUFFER text = {0};
        const char *line = view_read(view, record, KIB, &text) ? NULL : strchr(text.data, '\n');
        if (line)
            return parse_sha256(line + 1, digest);
    }
    return false;
}

bool find_hub_sum(const struct view *view, const char *path, struct expected_sum *sum)
{
    *sum = (struct expected_sum){.algorithms = SHA256};
    return sum_from_cache(view, path, &sum->digest) || sum_from_download(view, path, &sum->digest);
}

void expect_hub_sum(struct listing *listing, uint32_t shard)
{
    struct expected_sum sum;
    if (find_hub_sum(listing->view, plan_text(listing->plan, listing->plan->shards.at[shard].path),
                     &sum))
        list_expect(listing, shard, sum);
    else
        shard_fail(listing->plan, shard,
                   "verify=hub found no SHA-256 for it: it is in no Hugging Face cache or download "
                   "folder that records one");
}
