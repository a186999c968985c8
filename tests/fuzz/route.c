/* No input is a route without the key. Once it is signed, what is accepted is safe to use. */
#include "core/route/route.h"
#include "tests/fuzz/fuzz.h"

static const struct secret key = {{1}};
static struct route route, again;

/* As docs/architecture.md describes it. */
static void sign(json_t *document, struct buffer *out)
{
    AUTO_BUFFER covered = {0};
    json_object_del(document, "authenticated_digest");
    buffer_puts(&covered, "shardfs route\n");
    json_print(&covered, json_incref(document), JSON_COMPACT | JSON_SORT_KEYS | JSON_ENSURE_ASCII);
    struct digest mac = hmac_sha256(&key, covered.data, covered.size);
    json_object_set_new(document, "authenticated_digest", json_string(hex32(mac.bytes).text));
    json_print(out, json_incref(document), 0);
}

static void use(void)
{
    struct error error;
    uint32_t weights[MAX_DEVICES];
    uint64_t budgets[MAX_DEVICES];
    struct work_range ranges[MAX_DEVICES];
    REQUIRE(route.count >= 1 && route.count <= MAX_DEVICES);
    for (size_t i = 0; i < route.count; i++)
        weights[i] = route.devices[i].weight;
    REQUIRE(partition(weights, route.count, &(struct work_item){0, 9}, 1, ranges, &error) == 0);
    if (accepted(route_budgets_under(&route, route.limit, budgets, &error), &error))
        for (size_t i = 0; i < route.count; i++)
            REQUIRE(budgets[i] <= route.devices[i].identity.capacity);

    AUTO_BUFFER text = {0};
    route_sign(&route, &key);
    route_print(&route, &text);
    REQUIRE(route_parse(text.data, text.size, &key, &again, &error) == 0);
    REQUIRE(route_authenticate(&again, &key, &error) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error error;
    REQUIRE(!accepted(route_parse((const char *)data, size, &key, &route, &error), &error));
    json_auto_t *document = json_loadb((const char *)data, size, 0, NULL);
    if (!json_is_object(document))
        return 0;
    AUTO_BUFFER text = {0};
    sign(document, &text);
    if (accepted(route_parse(text.data, text.size, &key, &route, &error), &error))
        use();
    else
        REQUIRE(!strstr(error.text, "mismatch") || strstr(text.data, "mismatch"));
    return 0;
}
