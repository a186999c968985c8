#include "core/manifest/options.h"

#include <strings.h>

#include "core/base/text.h"
#include "core/route/share.h"

static const char *const op_names[] = {[OP_LOAD] = "load", [OP_DIGEST] = "digest", NULL};

const char *op_name(enum op op)
{
    return op_names[op];
}

/* The index of `value` in a list that ends in NULL. */
static int choose(const char *value, const char *const *choices, struct error *error)
{
    AUTO_BUFFER list = {0};
    for (int i = 0; choices[i]; i++) {
        if (strcasecmp(value, choices[i]) == 0)
            return i;
        buffer_printf(&list, "%s%s", !i ? "" : choices[i + 1] ? ", " : " or ", choices[i]);
    }
    return FAIL(error, EINVAL, "expected %s, not '%s'", buffer_text(&list), value);
}

#define CHOOSE(value, error, ...) choose(value, (const char *const[]){__VA_ARGS__, NULL}, error)

static int set_op(struct manifest *manifest, char *value, struct error *error)
{
    int choice = choose(value, op_names, error);
    TRY(choice);
    manifest->op = (enum op)choice;
    return 0;
}

static int set_route(struct manifest *manifest, char *value, struct error *error)
{
    manifest->route = value;
    return is_valid_name(value) ? 0 : FAIL(error, EINVAL, "'%s' is not a route's name", value);
}

static int set_adapters(struct manifest *manifest, char *value, struct error *error)
{
    for (char *rest, *id = strtok_r(value, ", \t", &rest); id; id = strtok_r(NULL, ", \t", &rest)) {
        EACH (earlier, manifest->adapters)
            if (equal(*earlier, id))
                return FAIL(error, EINVAL, "%s is named twice", id);
        if (manifest->adapters.count == MAX_DEVICES)
            return FAIL(error, EINVAL, "a job uses at most %d adapters", MAX_DEVICES);
        PUSH(manifest->adapters, id);
    }
    return manifest->adapters.count ? 0 : FAIL(error, EINVAL, "it names no adapter");
}

static int add_sums(struct manifest *manifest, char *value, struct error *error)
{
    (void)error;
    PUSH(manifest->sources, (struct source){.path = value, .is_sums_file = true});
    return 0;
}

static int add_only(struct manifest *manifest, char *value, struct error *error)
{
    if (manifest->only.count == MAX_PATTERNS)
        return FAIL(error, EINVAL, "the limit is %d patterns", MAX_PATTERNS);
    PUSH(manifest->only, value);
    return 0;
}

static int set_format(struct manifest *manifest, char *value, struct error *error)
{
    int choice = CHOOSE(value, error, "safetensors", "raw");
    manifest->raw = choice == 1;
    return choice;
}

static int set_verify(struct manifest *manifest, char *value, struct error *error)
{
    manifest->verify_hub = true;
    return CHOOSE(value, error, "hub");
}

static int set_hash(struct manifest *manifest, char *value, struct error *error)
{
    int choice = CHOOSE(value, error, "blake3", "sha256", "sha-256");
    manifest->hash = choice > 0 ? SHA256 : BLAKE3;
    return choice;
}

/* The kinds of job that an option applies to. */
enum { TENSORS = 1, RAW = 2, DIGEST = 4, LOAD = TENSORS | RAW, FILES = LOAD | DIGEST, ANY = FILES };

static const struct option {
    const char *key;
    int (*set)(struct manifest *manifest, char *value, struct error *error);
    unsigned kinds;
    bool repeatable;
} options[] = {
    {"op", set_op, ANY},
    {"route", set_route, ANY},
    {"adapters", set_adapters, ANY},
    {"sums", add_sums, FILES, true},
    {"only", add_only, LOAD, true},
    {"format", set_format, LOAD},
    {"verify", set_verify, FILES},
    {"hash", set_hash, FILES},
};
_Static_assert(COUNT(options) <= MAX_OPTIONS, "options_seen is too small");

static int unknown_option(const char *key, struct error *error)
{
    const char *nearest = NULL;
    unsigned distance = strlen(key) > 4 ? 3 : 2;
    for (size_t i = 0; i < COUNT(options); i++) {
        unsigned to_this = edit_distance(key, options[i].key);
        if (to_this < distance) {
            distance = to_this;
            nearest = options[i].key;
        }
    }
    if (nearest)
        return FAIL(error, EINVAL, "unknown option '%s'; did you mean '%s'?", key, nearest);
    return FAIL(error, EINVAL, "unknown option '%s'; a file of that name needs ./ in front", key);
}

int option_set(struct manifest *manifest, struct options_seen *seen, const char *key, char *value,
               unsigned line, struct buffer *canonical, struct error *error)
{
    size_t i = 0;
    while (i < COUNT(options) && strcasecmp(key, options[i].key) != 0)
        i++;
    if (i == COUNT(options))
        return unknown_option(key, error);
    const struct option *option = &options[i];
    if (!*value)
        return FAIL(error, EINVAL, "%s= has no value", option->key);

    struct digest digest = blake3(value, strlen(value));
    if (seen->line[i] && !option->repeatable) {
        if (digest_equal(&digest, &seen->value[i]))
            return 0;
        return FAIL(error, EINVAL, "%s= has another value on line %u", option->key, seen->line[i]);
    }
    if (!seen->line[i])
        seen->line[i] = line;
    seen->value[i] = digest;
    if (option->set == set_adapters || (option->set == set_route && !manifest->placement_line))
        manifest->placement_line = line;
    buffer_printf(canonical, "%s=%s\n", option->key, value);
    bool crowded = !option->repeatable && strchr(value, '=');
    if (option->set(manifest, value, error) < 0)
        return FAIL(error, EINVAL, "%s=: %s%s", option->key, error->text,
                    crowded ? "; put each option on a line of its own" : "");
    return 0;
}

int options_check(const struct manifest *manifest, const struct options_seen *seen,
                  struct error *error)
{
    unsigned kind = manifest->op == OP_DIGEST ? DIGEST : manifest->raw ? RAW : TENSORS;
    for (size_t i = 0; i < COUNT(options); i++)
        if (seen->line[i] && !(options[i].kinds & kind))
            return FAIL(error, EINVAL, "line %u: %s= does not apply to %s=%s", seen->line[i],
                        options[i].key, kind == RAW ? "format" : "op",
                        kind == RAW ? "raw" : op_name(manifest->op));
    return 0;
}
