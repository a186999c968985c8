#include "core/plan/stages.h"

#include <fnmatch.h>

#include "core/base/text.h"
#include "core/route/share.h"

#define MATCHES(name, ...) matches(name, (const char *const[]){__VA_ARGS__, NULL})

/* A tensor in a numbered stack of layers, such as model.layers.7. */
struct layered {
    const char *stack;
    size_t stack_length, tensor;
    uint64_t layer;
};

static bool matches(const char *name, const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, name, 0) != 0)
        patterns++;
    return *patterns != NULL;
}

static bool find_layer(const char *name, struct layered *found)
{
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        size_t digits = strspn(dot + 1, "0123456789");
        if (digits && digits < 19 && (dot[1 + digits] == '.' || !dot[1 + digits])) {
            *found =
                (struct layered){name, (size_t)(dot - name), .layer = strtoull(dot + 1, NULL, 10)};
            return !is_other_modality(name);
        }
    }
    return false;
}

static int compare_stacks(const struct layered *a, const struct layered *b)
{
    return a->stack_length != b->stack_length ? COMPARE(a->stack_length, b->stack_length)
                                              : memcmp(a->stack, b->stack, a->stack_length);
}

static int compare_layered(const void *left, const void *right)
{
    const struct layered *a = left, *b = right;
    int order = compare_stacks(a, b);
    return order ? order : COMPARE(a->layer, b->layer);
}

static void place_ends(const struct catalog *catalog, const struct model *model, uint32_t pp,
                       uint32_t *stages)
{
    size_t inputs = 0, heads = 0, only = 0;
    for (size_t i = 0; i < catalog->tensors.count; i++) {
        const char *name = stored_name(catalog, &catalog->tensors.at[i]);
        bool first = is_other_modality(name) ||
                     MATCHES(name, "*embed_tokens*", "*embeddings*", "*embed_in*");
        bool last = MATCHES(name, "*head*", "*norm*", "*ln_f*", "output.*", "*embed_out*",
                            "*pooler*", "classifier.*", "score.*", "cls.*");
        stages[i] = last && !first ? pp - 1 : 0;
        bool is_input =
            MATCHES(name, "*embed_tokens.weight", "*wte.weight", "*tok_embeddings.weight",
                    "*word_embeddings.weight", "*embed_in.weight");
        bool is_head = MATCHES(name, "*lm_head.weight", "output.weight", "embed_out.weight");
        inputs += is_input;
        heads += is_head;
        only = is_input || is_head ? i : only;
    }
    if (inputs + heads == 1 && !model->untied)
        stages[only] = BOTH_ENDS;
}

/* Keeps just the stack with the most bytes, which is the model's own, and returns its length. */
static size_t keep_main_stack(const struct catalog *catalog, struct layered *all, size_t count)
{
    size_t best = 0, best_count = 0;
    uint128 best_bytes = 0;
    for (size_t start = 0, end = 0; start < count; start = end) {
        uint128 bytes = 0;
        for (; end < count && compare_stacks(&all[start], &all[end]) == 0; end++)
            bytes += catalog->tensors.at[all[end].tensor].bytes + 1;
        if (bytes > best_bytes) {
            best = start;
            best_count = end - start;
            best_bytes = bytes;
        }
    }
    memmove(all, all + best, best_count * sizeof(*all));
    return best_count;
}

int assign_stages(const struct catalog *catalog, const struct model *model, const uint32_t *weights,
                  uint32_t pp, uint32_t *stages, struct error *error)
{
    place_ends(catalog, model, pp, stages);
    AUTO_FREE struct layered *all = NEW(struct layered, catalog->tensors.count);
    AUTO_FREE struct work_item *layers = NEW(struct work_item, catalog->tensors.count);
    size_t count = 0, layer_count = 0;
    for (size_t i = 0; i < catalog->tensors.count; i++)
        if (find_layer(stored_name(catalog, &catalog->tensors.at[i]), &all[count]))
            all[count++].tensor = i;
    qsort(all, count, sizeof(*all), compare_layered);
    count = keep_main_stack(catalog, all, count);
    for (size_t i = 0; i < count; i++) {
        if (!i || all[i].layer != all[i - 1].layer)
            layers[layer_count++].index = all[i].layer;
        layers[layer_count - 1].bytes += catalog->tensors.at[all[i].tensor].bytes;
    }
    if (layer_count < pp)
        return FAIL(
            error, EINVAL,
            "pp=%u needs a layer for each stage, but the checkpoint has %zu numbered layers", pp,
            layer_count);

    struct work_range ranges[MAX_DEVICES];
    TRY(partition(weights, pp, layers, layer_count, ranges, error));
    size_t end = 0, next = 0;
    for (uint32_t stage = 0; stage < pp; stage++) {
        /* The partition may leave a stage empty; each must get at least one layer. */
        size_t wanted = (size_t)(ranges[stage].items - layers) + ranges[stage].count;
        end = MIN(MAX(wanted, end + 1), layer_count - (pp - 1 - stage));
        for (; next < count && all[next].layer <= layers[end - 1].index; next++)
            stages[all[next].tensor] = stage;
    }
    return 0;
}
